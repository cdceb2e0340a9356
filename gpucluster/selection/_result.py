"""The result of `choose_k`: the scores of each k, and the suggested k."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

_WEAK_SILHOUETTE = 0.25


@dataclass(frozen=True, repr=False)
class KChoice:
    """The result of `choose_k`. Printing it shows the table and the reason.

    Attributes
    ----------
    k : int
        The k with the highest silhouette. Ties go to the lowest k.
    reason : str
        The evidence for and against the suggestion.
    table : dict
        Columns with one value for each k, in a form that `pandas.DataFrame` accepts: "k",
        "inertia", "silhouette", "calinski_harabasz", "davies_bouldin" and "sizes".
        "silhouette_rows" is the number of rows that were scored against all rows, and
        "silhouette_error" is the standard error, or 0 if all rows were scored. Undefined scores, as
        for k=1, are NaN.
    estimator : estimator
        The fitted model for the suggested k.
    labels : array of shape (n,)
        The labels of that model.
    """

    k: int
    reason: str
    table: dict[str, Any]
    estimator: Any
    labels: Any

    def plot(self, ax: Any = None) -> Any:
        """Draw the scores against k; see `gpucluster.plots.plot_scores`.

        Parameters
        ----------
        ax : four matplotlib Axes, or one for the silhouette alone, default=None
            The Axes to draw on. `None` creates a figure.

        Returns
        -------
        axes : array of matplotlib Axes
            The Axes drawn on.
        """
        from ..plots import plot_scores

        return plot_scores(self, ax=ax)

    def __repr__(self) -> str:
        table = self.table
        lines = [["k", "inertia", "silhouette", "Calinski-Harabasz", "Davies-Bouldin", "sizes"]]
        for i, k in enumerate(table["k"]):
            error = table["silhouette_error"][i]
            sizes = table["sizes"][i]
            lines.append(
                [
                    f"{'*' * int(k == self.k)}{k}",
                    f"{table['inertia'][i]:.6g}",
                    f"{table['silhouette'][i]:.4f}" + (f" +/- {error:.4f}" if error > 0 else ""),
                    f"{table['calinski_harabasz'][i]:.6g}",
                    f"{table['davies_bouldin'][i]:.4f}",
                    f"{sizes.min():,} to {sizes.max():,}",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.rjust, line, widths)) for line in lines]
        if note := _format_sampling_note(table):
            text.append(note)
        return "\n".join([*text, "", textwrap.fill(self.reason, 90)])


def _format_sampling_note(table: dict[str, Any]) -> str:
    n_samples = table["sizes"][0].sum()
    rows = table["silhouette_rows"]
    sampled = rows[(rows > 0) & (rows < n_samples)]
    if not len(sampled):
        return ""
    return (
        f"Silhouettes with a standard error score {sampled[0]:,} random rows against all "
        f"{n_samples:,}."
    )


def explain_choice(table: dict[str, Any], best: int) -> str:
    """Describe the evidence for and against row `best` of `table`."""
    ks = table["k"]
    values = table["silhouette"]
    errors = table["silhouette_error"]
    scored = np.flatnonzero(~np.isnan(values))
    sentences = [f"k={ks[best]} has the highest silhouette, {values[best]:.3f}."]
    if len(others := scored[scored != best]):
        runner_up = others[values[others].argmax()]
        is_within_error = values[best] - values[runner_up] < 2 * np.hypot(
            errors[best], errors[runner_up]
        )
        sentences.append(
            f"Next is k={ks[runner_up]} with {values[runner_up]:.3f}"
            + (", which is within the sampling error." if is_within_error else ".")
        )
    for name, choice in (
        ("Calinski-Harabasz", scored[table["calinski_harabasz"][scored].argmax()]),
        ("Davies-Bouldin", scored[table["davies_bouldin"][scored].argmin()]),
    ):
        sentences.append(f"{name} agrees." if choice == best else f"{name} prefers k={ks[choice]}.")
    if values[best] < _WEAK_SILHOUETTE:
        sentences.append(
            "So low a silhouette means that the clusters overlap, or that there are none."
        )
    if best == scored[-1] or (best == scored[0] and ks[best] > 2):
        sentences.append("It lies at the end of the range, so a k beyond that may be better.")
    return " ".join(sentences)
