"""Directed graphical models (MML 8.5): the factorisation and d-separation."""

import re
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from mmlppl.backend.forms import Tensor
from mmlppl.backend.pymc_density import is_pymc_model
from mmlppl.core.base import Model
from mmlppl.display import DisplayContent, Plottable
from mmlppl.errors import ModelError, format_list, format_suggestion
from mmlppl.tables.reading import Data

if TYPE_CHECKING:
    import networkx as nx
    import pymc as pm

Nodes = Hashable | Iterable[Hashable]
_LATEX_ESCAPES = {"\\": r"\backslash{}", "^": r"\hat{}", "~": r"\sim{}", " ": r"\ "} | {c: f"\\{c}" for c in "_%$#&{}"}


class Graph(Plottable):
    """A directed acyclic graph of variables. ``Graph.of`` reads one from a model.

    Parameters
    ----------
    edges : iterable of pairs
        Each is (parent, child).
    nodes : iterable
        Additional nodes that have no edges.
    observed : iterable
        The nodes to mark as observed in the diagram.
    plates : mapping
        From a plate's label to the nodes inside it.

    Examples
    --------
    >>> graph = mp.Graph([("rain", "wet"), ("sprinkler", "wet")])
    >>> graph.d_separated("rain", "sprinkler"), graph.d_separated("rain", "sprinkler", given="wet")
    (True, False)
    """

    network: nx.DiGraph
    """The networkx graph."""

    def __init__(
        self,
        edges: Iterable[tuple[Hashable, Hashable]],
        *,
        nodes: Nodes = (),
        observed: Nodes = (),
        plates: Mapping[str, Nodes] | None = None,
    ) -> None:
        import networkx as nx

        if isinstance(edges, Model) or is_pymc_model(edges):
            self.network = Graph.of(edges).network
            return
        pairs = list(edges) if isinstance(edges, Iterable) else [edges]
        if invalid_edges := [pair for pair in pairs if not isinstance(pair, tuple | list) or len(pair) != 2]:
            raise ModelError(f'Each edge must be a pair such as ("rain", "wet"), not {invalid_edges[0]!r}.')
        self.network = nx.DiGraph(list(map(tuple, pairs)))
        self.network.add_nodes_from(nodes if isinstance(nodes, Iterable) and not isinstance(nodes, str) else [nodes])
        if not nx.is_directed_acyclic_graph(self.network):
            cycle = [parent for parent, _ in nx.find_cycle(self.network)]
            raise ModelError(f"The edges form a cycle: {' -> '.join(map(str, [*cycle, cycle[0]]))}. Remove one.")
        nx.set_node_attributes(self.network, "latent", "kind")
        nx.set_node_attributes(self.network, dict.fromkeys(self._validate_nodes(observed), "observed"), "kind")
        for label, plate_nodes in (plates or {}).items():
            for node in self._validate_nodes(plate_nodes):
                self.network.nodes[node]["plate"] = (*self.get_plate(node), str(label))

    @classmethod
    def of(cls, model: Any, data: Data = None) -> Graph:
        """A model's graph.

        Parameters
        ----------
        model : pm.Model, Fit or declared model
            An array in it is one node.
        data : table
            Needed for a declared model.

        Returns
        -------
        Graph

        Examples
        --------
        >>> mp.Graph.of(mp.Proportion("hit"), {"hit": [1, 1, 0]}).factorization()
        'p(p) p(y | p)'
        """
        model = _convert_to_pymc(model, data)
        groups = {
            "constant": model.data_vars,
            "latent": model.free_RVs,
            "deterministic": model.deterministics,
            "observed": model.observed_RVs,
            "potential": model.potentials,
        }
        kinds = {variable: kind for kind, members in groups.items() for variable in members}
        edges = [(parent.name, variable.name) for variable in kinds for parent in _find_named_parents(variable, kinds)]
        graph = cls(edges, nodes=[variable.name for variable, kind in kinds.items() if kind != "constant"])
        for variable, kind in kinds.items():
            if variable.name in graph.network:
                dims = model.named_vars_to_dims.get(variable.name) or ()
                sizes = (
                    () if dims or not variable.ndim else ("×".join(str(size or "n") for size in variable.type.shape),)
                )
                graph.network.nodes[variable.name].update(kind=kind, plate=(*map(str, dims), *sizes))
        return graph

    @property
    def nodes(self) -> list[Hashable]:
        """The nodes in topological order."""
        import networkx as nx

        indices = {node: index for index, node in enumerate(self.network)}
        return list(nx.lexicographical_topological_sort(self.network, indices.get))

    @property
    def edges(self) -> list[tuple[Hashable, Hashable]]:
        return list(self.network.edges)

    def kind(self, node: Hashable) -> str:
        """``"latent"``, ``"observed"``, ``"deterministic"``, ``"constant"`` or ``"potential"``."""
        return self.network.nodes[node]["kind"]

    def get_plate(self, node: Hashable) -> tuple[str, ...]:
        return self.network.nodes[node].get("plate", ())

    def d_separated(self, a: Nodes, b: Nodes, given: Nodes = ()) -> bool:
        """Whether the graph makes ``a`` independent of ``b`` given ``given``.

        A Potential always counts as given, and so does any node that the given ones determine.

        Parameters
        ----------
        a, b, given : node or set of nodes
            They must not overlap.

        Returns
        -------
        bool

        Examples
        --------
        >>> mp.Graph([("rain", "wet"), ("sprinkler", "wet")]).d_separated("rain", "sprinkler")
        True
        """
        import networkx as nx

        sources, targets, conditioned = self._resolve_query(a, b, given)
        return not sources or not targets or bool(nx.is_d_separator(self.network, sources, targets, conditioned))

    def open_path(self, a: Nodes, b: Nodes, given: Nodes = ()) -> list[Hashable] | None:
        """A shortest path that keeps ``a`` and ``b`` dependent.

        Parameters
        ----------
        a, b, given
            As for ``d_separated``.

        Returns
        -------
        list or None
            Its nodes, or None if the two are d-separated.

        Examples
        --------
        >>> mp.Graph([("rain", "wet"), ("sprinkler", "wet")]).open_path("rain", "sprinkler", given="wet")
        ['rain', 'wet', 'sprinkler']
        """
        import networkx as nx

        sources, targets, conditioned = self._resolve_query(a, b, given)
        open_colliders = conditioned.union(*(nx.ancestors(self.network, node) for node in conditioned))
        queue, visited = deque(([node], False) for node in self.nodes if node in sources), set()
        while queue:
            path, from_parent = queue.popleft()
            if (node := path[-1]) in targets:
                return path
            if (node, from_parent) not in visited:
                visited.add((node, from_parent))
                if node not in conditioned:
                    queue.extend(([*path, child], True) for child in self.network.successors(node))
                can_visit_parents = (
                    node in open_colliders if from_parent else node not in conditioned
                )  # from a parent, it is a collider
                if can_visit_parents:
                    queue.extend(([*path, parent], False) for parent in self.network.predecessors(node))
        return None

    def explain(self, a: Nodes, b: Nodes, given: Nodes = ()) -> str:
        """The result of ``d_separated`` as a sentence, with any open path.

        Parameters
        ----------
        a, b, given
            As for ``d_separated``.

        Returns
        -------
        str

        Examples
        --------
        >>> mp.Graph([("rain", "wet"), ("sprinkler", "wet")]).explain("rain", "sprinkler", given="wet")
        'Not d-separated: the path rain -> wet <- sprinkler is open.'
        """
        if (path := self.open_path(a, b, given)) is None:
            return "d-separated: every path is blocked."
        steps = (f" {'->' if self.network.has_edge(*pair) else '<-'} {pair[1]}" for pair in pairwise(path))
        return f"Not d-separated: the path {path[0]}{''.join(steps)} is open."

    def factorization(self) -> str:
        """The joint density as a product. A Potential is a factor ψ.

        Returns
        -------
        str

        Examples
        --------
        >>> mp.Graph([("a", "b")]).factorization()
        'p(a) p(b | a)'
        """
        return self._format_product(str, " | ", "ψ")

    def latex(self) -> str:
        r"""The factorisation in LaTeX.

        Returns
        -------
        str

        Examples
        --------
        >>> print(mp.Graph([("a", "b")]).latex())
        p(a)\, p(b \mid a)
        """

        def format_node(node: Hashable) -> str:
            text = str(node)
            is_symbol = re.fullmatch(r"[A-Za-z](_\d)?", text)
            return text if is_symbol else rf"\mathrm{{{''.join(_LATEX_ESCAPES.get(c, c) for c in text)}}}"

        return self._format_product(format_node, r" \mid ", r"\psi").replace(") p(", r")\, p(")

    def to_dot(self) -> str:
        """Graphviz source for the plate diagram. ``plot`` draws one without Graphviz.

        Returns
        -------
        str

        Examples
        --------
        >>> '"a" -> "b"' in mp.Graph([("a", "b")]).to_dot()
        True
        """

        def quote_identifier(value: Hashable) -> str:
            return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'

        styles = {"latent": "", "observed": "style=filled", "deterministic": "shape=box", "constant": "shape=plaintext"}
        lines = [f"{quote_identifier(node)} [{styles.get(self.kind(node), 'shape=octagon')}]" for node in self.nodes]
        for index, plate in enumerate(dict.fromkeys(filter(None, map(self.get_plate, self.nodes)))):
            plate_nodes = " ".join(quote_identifier(node) for node in self.nodes if self.get_plate(node) == plate)
            label = quote_identifier(" × ".join(plate))
            lines.append(f"subgraph cluster_{index} {{label={label} labelloc=b labeljust=r {plate_nodes}}}")
        lines += [f"{quote_identifier(parent)} -> {quote_identifier(child)}" for parent, child in self.edges]
        return "digraph {\n  " + "\n  ".join(lines) + "\n}\n"

    def build_display(self) -> DisplayContent:
        return DisplayContent(f"Graph of {format_list(self.nodes, 12)}", None, [self.factorization()])

    def _format_product(self, format_node: Callable[[Hashable], str], separator: str, potential: str) -> str:
        sources: dict[Hashable, list[Hashable]] = {}  # random parents, through deterministic nodes
        factors = []
        for node in self.nodes:
            parent_sources = (
                [parent] if self.kind(parent) in ("latent", "observed") else sources[parent]
                for parent in self.network.predecessors(node)
            )
            sources[node] = list(dict.fromkeys(source for group in parent_sources for source in group))
            parents = ", ".join(map(format_node, sources[node]))
            if self.kind(node) == "potential":
                factors.append(f"{potential}({parents})")
            elif self.kind(node) in ("latent", "observed"):
                factors.append(f"p({format_node(node)}{separator * bool(parents)}{parents})")
        return " ".join(factors)

    def _validate_nodes(self, nodes: Any) -> set[Hashable]:
        is_single = isinstance(nodes, str) or not isinstance(nodes, Iterable) or nodes in self.network
        node_set = {nodes} if is_single else set(nodes)
        if unknown := sorted(node_set - set(self.network), key=str):
            raise ModelError(
                f"The graph has no node {unknown[0]!r}. {format_suggestion(str(unknown[0]), self.network)}"
            )
        return node_set

    def _resolve_query(self, a: Nodes, b: Nodes, given: Nodes) -> tuple[set[Hashable], set[Hashable], set[Hashable]]:
        sources, targets, conditioned = map(self._validate_nodes, (a, b, given))
        if overlap := (sources & targets) | ((sources | targets) & conditioned):
            raise ModelError(
                f"{format_list(overlap)} is in more than one of a, b and given. The three must not overlap."
            )
        for node in self.nodes:
            kind, is_determined = self.kind(node), conditioned.issuperset(self.network.predecessors(node))
            if kind in ("potential", "constant") or (kind == "deterministic" and is_determined):
                conditioned.add(node)
        return sources - conditioned, targets - conditioned, conditioned


def _convert_to_pymc(model: Any, data: Data) -> pm.Model:
    if isinstance(model, Model):
        if data is None:
            raise ModelError("A declared model's graph depends on its table: Graph.of(model, data).")
        return model.to_pymc(data)
    if hasattr(model, "create_problem"):
        return model.problem.model.to_pymc(model.problem.rows)
    if not is_pymc_model(model):
        raise ModelError(f"Graph.of takes a pm.Model, a Fit or a declared model, not {type(model).__name__}.")
    return model


def _find_named_parents(variable: Tensor, named: Collection[Tensor]) -> list[Tensor]:
    """Return the nearest ancestors of ``variable`` in ``named``, ignoring dependencies on a shape only."""
    from pytensor.graph.traversal import ancestors

    inputs = list(variable.owner.inputs) if variable.owner else []
    reached = ancestors(inputs, list(named))
    shapes = [
        ancestor for ancestor in reached if ancestor.owner and type(ancestor.owner.op).__name__ in ("Shape", "Shape_i")
    ]
    return [ancestor for ancestor in ancestors(inputs, [*named, *shapes]) if ancestor in named]
