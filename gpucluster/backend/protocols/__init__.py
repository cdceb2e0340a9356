"""The backend interface: each family's primitives and the data types that they exchange."""
