"""Markdown tables of benchmark results."""

from itertools import groupby
from statistics import geometric_mean

TITLES = {
    "ours": "archdsl",
    "stock": "Stock",
    "channels_last": "Channels-last",
    "memory_efficient": "`memory_efficient`",
    "compile": "`torch.compile`",
    "reduce_overhead": "`reduce-overhead`",
    "onnxruntime": "ONNX Runtime",
    "plain": "`plain=True`",
}


def table(header, rows):
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _label(case):
    name = case["network"] + ("" if case["published_stock"] else " †")
    return [name, "×".join(map(str, case["input"]))]


def _columns(cases, field):
    return [n for n in TITLES if any(field in case["results"].get(n, {}) for case in cases)]


def _speed_up(case, name):
    results = case["results"]
    both = name != "ours" and {"ours", name} <= results.keys()
    return results[name]["ms"] / results["ours"]["ms"] if both else None


def _times(cases):
    names, rows = _columns(cases, "ms"), []

    def cell(case, name):
        if name not in case["results"]:
            return ""
        ratio = _speed_up(case, name)
        return number(case["results"][name]["ms"]) + (f" ({ratio:.2f}×)" if ratio else "")

    def series(case):
        by_batch = case["group"] == "suite" and not case["training"]
        return case["group"], case["input"][0] if by_batch else 0

    for (group, batch), members in groupby(sorted(cases, key=series), series):
        members = list(members)
        rows += [_label(case) + [cell(case, name) for name in names] for case in members]
        if len(members) > 1:
            ratios = [list(filter(None, (_speed_up(c, name) for c in members))) for name in names]
            means = [f"**{geometric_mean(some):.2f}×**" if some else "" for some in ratios]
            rows.append([f"**Geometric mean, {group}**", f"batch {batch}" if batch else "", *means])
    return table(["Network", "Input", *map(TITLES.get, names)], rows)


def _figures(cases, fields, share_of=None):
    names = _columns(cases, fields[-1])

    def cell(case, name):
        result = case["results"].get(name, {})
        present = [field for field in fields if field in result]
        text = " / ".join(number(result[field]) for field in present)
        if name == "ours" and (base := case["results"].get(share_of)) and present:
            text += " (" + " / ".join(f"{result[f] / max(base[f], 1):.0%}" for f in present) + ")"
        return text

    rows = [_label(case) + [cell(case, name) for name in names] for case in cases]
    return names and table(["Network", "Input", *map(TITLES.get, names)], rows)


def report(run):
    parts = [run["machine"]]

    def kind(case):
        return case["precision"] != "fp32", not case["training"]

    for _, cases in groupby(sorted(run["cases"], key=kind), kind):
        cases = list(cases)
        title = f"{'Training' if cases[0]['training'] else 'Inference'}, {cases[0]['precision']}"
        memory = "saved for backward / peak" if _columns(cases, "saved_mib") else "peak"
        sections = {
            "ms a step (archdsl's speed-up)": _times(cases),
            f"MiB {memory} (share of stock)": _figures(cases, ["saved_mib", "peak_mib"], "stock"),
            "seconds to the end of the first step": _figures(cases, ["first_s"]),
        }
        parts += [f"### {title}: {name}\n\n{body}" for name, body in sections.items() if body]
        errors = [case["results"].get("ours", {}).get("error") for case in cases]
        if errors := [error for error in errors if error is not None]:
            parts.append(f"Largest relative error of `optimize` in these runs: {max(errors):.0e}.")
    if not all(case["published_stock"] for case in run["cases"]):
        parts.append("† No library has this network, so stock is archdsl's `plain=True` module.")
    if run["skipped"]:
        parts.append(
            "Not run, for lack of time or after an error: " + "; ".join(run["skipped"]) + "."
        )
    return "\n\n".join(parts)
