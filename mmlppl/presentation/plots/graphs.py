"""A plate diagram, without Graphviz."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import count, product

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from mmlppl.evaluation.graph import Graph
from mmlppl.presentation.plots.canvas import GREY, INK, Panel, Panels, build_panels, format_label

type Position = tuple[float, float]

_SHAPES = {"deterministic": "square,pad=0.45", "constant": "square,pad=0.2", "potential": "sawtooth,pad=0.5"}


@build_panels.register
def _build_graph_panels(graph: Graph) -> Panels:
    return {"diagram": Panel(partial(_draw_graph, graph), "")}


def _compute_layout(graph: Graph) -> dict[Hashable, Position]:
    """Position each node one layer above its highest child. A plate reserves its cells, to exclude other nodes."""
    layers: dict[Hashable, int] = {}
    blocks: dict[Hashable, dict[int, list[Hashable]]] = defaultdict(lambda: defaultdict(list))
    for node in reversed(graph.nodes):
        layers[node] = 1 + max((layers[child] for child in graph.network.successors(node)), default=-1)
        blocks[graph.get_plate(node) or (None, node)][layers[node]].append(node)
    positions: dict[Hashable, Position] = {}
    occupied_cells: set[tuple[int, int]] = set()
    for rows in blocks.values():
        width, span = max(map(len, rows.values())), range(min(rows), max(rows) + 1)
        children = [
            positions[c][0] for nodes in rows.values() for n in nodes for c in graph.network[n] if c in positions
        ]
        target_x = round(sum(children) / max(len(children), 1))
        candidate_xs = (target_x + sign * step for step in count() for sign in (-1, 1))
        left = next(x for x in candidate_xs if occupied_cells.isdisjoint(product(range(x, x + width), span)))
        occupied_cells.update(product(range(left, left + width), span))
        positions |= {node: (left + i, layer) for layer, nodes in rows.items() for i, node in enumerate(nodes)}
    return positions


def _draw_graph(graph: Graph, ax: Axes) -> None:
    positions = _compute_layout(graph)
    font_size = min(8.5, 38 / max(len({x for x, _ in positions.values()}), 1))
    boxes = {
        node: _draw_node(ax, str(node), graph.kind(node), position, font_size) for node, position in positions.items()
    }
    for parent, child in graph.edges:
        _draw_edge(ax, positions[parent], positions[child], boxes[parent], boxes[child])
    for plate in dict.fromkeys(filter(None, map(graph.get_plate, positions))):
        member_positions = [position for node, position in positions.items() if graph.get_plate(node) == plate]
        _draw_plate(ax, " × ".join(plate), member_positions, 0.8 * font_size)
    xs, ys = zip(*positions.values(), strict=True) if positions else ((0.0,), (0.0,))
    ax.set(xlim=(min(xs) - 0.55, max(xs) + 0.55), ylim=(min(ys) - 0.5, max(ys) + 0.4))
    ax.set_axis_off()


def _draw_node(ax: Axes, name: str, kind: str, position: Position, font_size: float) -> Patch | None:
    box = {
        "boxstyle": _SHAPES.get(kind, "round,pad=0.55,rounding_size=1"),
        "fc": "#cccccc" if kind == "observed" else "white",
        "ec": "none" if kind == "constant" else INK,
    }
    text = "\n".join(format_label(part, 14) for part in name.split("::"))
    return ax.text(*position, text, ha="center", va="center", fontsize=font_size, bbox=box).get_bbox_patch()


def _draw_edge(ax: Axes, start: Position, end: Position, tail: Patch | None, head: Patch | None) -> None:
    """Draw an arrow, curved if a straight one would cross intermediate nodes."""
    dx, dy = abs(start[0] - end[0]), start[1] - end[1]
    curvature = 0.25 if dy > 1 and dx < 1 else 0
    arrow = {
        "arrowstyle": "-|>",
        "color": INK,
        "patchA": tail,
        "patchB": head,
        "connectionstyle": f"arc3,rad={curvature}",
    }
    ax.annotate("", end, start, arrowprops=arrow)


def _draw_plate(ax: Axes, name: str, member_positions: list[Position], font_size: float) -> None:
    xs, ys = zip(*member_positions, strict=True)
    left, right, bottom, top = min(xs) - 0.46, max(xs) + 0.46, min(ys) - 0.45, max(ys) + 0.28
    ax.add_patch(Rectangle((left, bottom), right - left, top - bottom, fill=False, color=GREY))
    ax.text(
        right - 0.03,
        bottom + 0.03,
        format_label(name, 18),
        ha="right",
        va="bottom",
        fontsize=font_size,
        color="#555555",
    )
