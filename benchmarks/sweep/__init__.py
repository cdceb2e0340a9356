"""Every public interface against its baselines, over input sizes and datasets."""
