"""Runs one accuracy study on the CPU. Finished trainings are cached in build/accuracy/."""

import argparse

from bench.accuracy import studies

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument(
        "study",
        choices=("table", "ablations", "noise", "degree", "links", "weights", "recency", "sizes"),
    )
    parser.add_argument(
        "--data", action="append", choices=studies.MODELS_BY_DATASET, help="for table and links"
    )
    parser.add_argument("--recipe", action="append", help="for table: only rows of this recipe")
    parser.add_argument("--plot", help="draw the study here, as .png or .svg")
    options = parser.parse_args()
    applicable = {"table": ("data", "recipe"), "links": ("data",), "weights": (), "recency": ()}
    for name in ("data", "recipe", "plot"):
        if getattr(options, name) and name not in applicable.get(options.study, ("plot",)):
            parser.error(f"--{name} does not apply to {options.study}")
    recipes = [options.recipe] * (options.study == "table")
    figure = getattr(studies, f"run_{options.study}")(options.data, *recipes)
    if options.plot:
        figure.savefig(options.plot, dpi=80)
