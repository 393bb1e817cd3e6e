"""The results as a table and a chart."""

import itertools


def build_rows(benchmarks, ceilings):
    """One record for each case, from pytest-benchmark's JSON. A skipped baseline is None."""
    for title, group in itertools.groupby(benchmarks, lambda entry: entry["group"]):
        by_name = {entry["extra_info"]["name"]: entry for entry in group}
        if "ours" not in by_name:
            continue
        info = by_name["ours"]["extra_info"]
        timings = dict.fromkeys(["ours", *info["baselines"]])
        for name, entry in by_name.items():
            peak = entry["extra_info"]["peak"]
            timings[name] = {
                "ms": round(1e3 * entry["stats"]["median"], 3),
                "MB": peak and round(peak / 1e6),
            }
        bounds = [info[unit] / ceilings[unit] for unit in ("bytes", "flops")]
        min_ms = 1e3 * max(*bounds, info["min_seconds"])
        yield {
            "work": title,
            "roofline": round(min_ms / timings["ours"]["ms"], 2),
            "timings": timings,
        }


def select_baselines(row):
    """The names of the code as users write it and of the fastest baseline that ran."""
    _, *names = row["timings"]
    ran = [name for name in names if row["timings"][name]]
    return names[0], min(ran, key=lambda name: row["timings"][name]["ms"], default=names[0])


def compute_speedup(row, name):
    return row["timings"][name]["ms"] / row["timings"]["ours"]["ms"]


def format_table(results):
    def format_cell(row, name):
        if not (timing := row["timings"][name]):
            return f"{name}: absent"
        cost = f"{timing['ms']:,.{(timing['ms'] < 100) + (timing['ms'] < 1)}f} ms"
        cost += "" if timing["MB"] is None else f", {timing['MB']:,} MB"
        return cost if name == "ours" else f"**{compute_speedup(row, name):.1f}×** {name}: {cost}"

    lines = ["| Work | Ours | Roofline | As users write it | Fastest baseline |", "|---" * 5 + "|"]
    for row in results["rows"]:
        users, best = select_baselines(row)
        absent = [
            format_cell(row, n) for n, timing in row["timings"].items() if not timing and n != users
        ]
        roofline_fraction = f"{row['roofline']:.0%}" if row["roofline"] else "–"
        cells = (
            row["work"],
            format_cell(row, "ours"),
            roofline_fraction,
            format_cell(row, users),
            "; ".join([format_cell(row, best), *absent]),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_chart(results, path):
    from matplotlib.figure import Figure

    rows = results["rows"]
    figure = Figure(figsize=(10, 1 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for which, label in enumerate(
        ["against the code as users write it", "against the fastest baseline"]
    ):
        names = [select_baselines(row)[which] for row in rows]
        ratios = [
            compute_speedup(r, n) if r["timings"][n] else float("nan")
            for r, n in zip(rows, names, strict=True)
        ]
        positions = [position + 0.4 * which - 0.2 for position in range(len(rows))]
        axes.bar_label(
            axes.barh(positions, ratios, 0.4, label=label), fmt="%.1f×", padding=2, size=8
        )
    axes.set_yticks(range(len(rows)), [row["work"].replace("`", "") for row in rows], size=8)
    axes.set(xscale="log", xlabel=f"times faster ({results['hardware']})")
    axes.set_xlim(min(1, axes.get_xlim()[0]), 1.5 * axes.get_xlim()[1])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path)
