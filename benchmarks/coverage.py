"""How often each 95% interval holds the true mean, for normal family values."""

import numpy as np
import xarray as xr

from patchstudy.analysis import bootstrap, supplementary

STUDIES, AT_ONCE = 10_000, 250


def main() -> None:
    rng = np.random.default_rng(0)
    print("| families | percentile bootstrap | t interval |\n|--:|--:|--:|")
    for size in (6, 12, 24):
        held = np.zeros(2)
        for _ in range(STUDIES // AT_ONCE):
            values = xr.DataArray(rng.normal(size=(AT_ONCE, size)), dims=("study", "family"))
            found = bootstrap(values).merge(supplementary(values))
            held += [((found[f"{kind}low"] <= 0) & (found[f"{kind}high"] >= 0)).sum().item() for kind in ("", "t_")]
        print(f"| {size} | {held[0] / STUDIES:.1%} | {held[1] / STUDIES:.1%} |")


if __name__ == "__main__":
    main()
