"""Graphs, drawn on the host as padded lists of whom each client hears from."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator

from lightyear_jax.core import host
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.keys import host_rng
from lightyear_jax.core.options import Options, option
from lightyear_jax.data.dataset import Rows

TOPOLOGIES = ("complete", "ring", "line", "star", "regular", "erdos_renyi")
MAX_SLOTS = 2**28
Neighbourhoods = Sequence[Collection[int]]


class TopologyOptions(Options):
    name: str = option("complete", f"{', '.join(TOPOLOGIES)}, or a file")
    degree: int = option(5, "each client's in regular, and the mean in erdos_renyi", ge=0)
    dynamic: bool = option(False, "redraw the graph, or the clients' places in it, each round")
    directed: bool = option(False, "an edge list's row 'a b' means only that a sends to b")

    @property
    def unused(self) -> set[str]:
        used = {
            "degree": self.name in ("regular", "erdos_renyi"),
            "directed": self.name not in TOPOLOGIES and not self.name.endswith(".json"),
        }
        return {key for key, is_used in used.items() if not is_used}


def draw(options: TopologyOptions, clients: int, rounds: int, seed: int) -> tuple[Rows, Rows]:
    """[graphs, clients, degree] neighbours and their mask: a graph a round if dynamic, else one."""
    random = options.name in ("regular", "erdos_renyi")
    count = rounds if options.dynamic and options.name != "complete" else 1
    if random:
        _check_degree(options, clients)
    width = _width(options, clients)
    if count * clients * width > MAX_SLOTS:
        raise InputError(
            f"{count:,} graphs of {clients:,} clients with up to {width:,} neighbours exceed the "
            f"limit of {MAX_SLOTS:,} entries. Use a fixed, sparser topology, such as regular."
        )
    fixed = None if random else _fixed(options, clients)
    graphs = []
    for index in range(count):
        rng = host_rng(seed, "topology", index)
        if fixed is None:
            graphs.append(_random(options, clients, rng))
        else:
            graphs.append(_reseated(fixed, rng) if count > 1 and index else fixed)
    width = max(width, *(len(ids) for graph in graphs for ids in graph))
    neighbours = np.full((count, clients, width), -1, np.int32)
    for table, graph in zip(neighbours, graphs, strict=True):
        for row, ids in zip(table, graph, strict=True):
            row[: len(ids)] = np.sort(np.fromiter(ids, np.int32))
    return np.maximum(neighbours, 0), neighbours >= 0


def _width(options: TopologyOptions, clients: int) -> int:
    """Slots for neighbours. Erdős–Rényi gets room to spare, so that seeds share their shapes."""
    widths = {
        "complete": clients - 1,
        "star": clients - 1,
        "regular": options.degree,
        "erdos_renyi": int(options.degree + 6 * options.degree**0.5 + 6),
    }
    return max(1, min(clients - 1, widths.get(options.name, 2)))


def _check_degree(options: TopologyOptions, clients: int) -> None:
    if options.degree >= clients:
        raise InputError(
            f"topology.degree = {options.degree} needs more than {clients} clients. "
            f"Lower it to {clients - 1} or less."
        )
    if options.name == "regular" and options.degree * clients % 2:
        raise InputError(
            f"No {options.degree}-regular graph on {clients} clients exists, as their product is "
            "odd. Change topology.degree or data.clients by one."
        )


def _random(options: TopologyOptions, clients: int, rng: Generator) -> Neighbourhoods:
    import networkx as nx

    seed = int(rng.integers(2**32))
    if options.name == "erdos_renyi":
        graph = nx.fast_gnp_random_graph(clients, options.degree / max(1, clients - 1), seed)
    elif 2 * options.degree < clients:
        graph = nx.random_regular_graph(options.degree, clients, seed)
    else:  # pairing stubs at random rarely succeeds on a dense graph
        graph = nx.complement(nx.random_regular_graph(clients - 1 - options.degree, clients, seed))
    return [graph[client] for client in range(clients)]


def _fixed(options: TopologyOptions, clients: int) -> Neighbourhoods:
    ids = np.arange(clients, dtype=np.int32)
    match options.name:
        case "complete":
            return [np.delete(ids, i) for i in range(clients)]
        case "ring":
            return [{(i - 1) % clients, (i + 1) % clients} - {i} for i in range(clients)]
        case "line":
            return [{max(i - 1, 0), min(i + 1, clients - 1)} - {i} for i in range(clients)]
        case "star":
            return [ids[1:], *([0] for _ in range(1, clients))]
    path = Path(options.name)
    if path.suffix != ".json":
        return _read_edges(path, clients, options.directed)
    lists = host.read_index_lists(path, None, "neighbours")
    if len(lists) != clients:
        raise InputError(f"{path} lists {len(lists)} clients, not {clients}. Match data.clients.")
    return [set(ids) - {client} for client, ids in enumerate(lists)]


def _read_edges(path: Path, clients: int, directed: bool) -> Neighbourhoods:
    senders: list[set[int]] = [set() for _ in range(clients)]
    for number, line in enumerate(host.read_text(path).splitlines(), 1):
        text = re.sub(r"#(?![A-Z/0]+[!?]|N/A).*", "", line)  # #REF! is a broken cell, no comment
        cells = [cell.removesuffix(".0") for cell in re.findall(r"""[^\s,;|"']+""", text)]
        is_header = not any(senders) and not any(cell.isdecimal() for cell in cells)
        if not cells or (is_header and not re.search(r"^\W*\d", line)):
            continue
        if len(cells) != 2 or not all(cell.isdecimal() and int(cell) < clients for cell in cells):
            raise InputError(
                f"{path}, row {number}: {line.strip()!r} is not an edge. "
                f"Write two client ids from 0 to {clients - 1}."
            )
        sender, receiver = map(int, cells)
        senders[receiver].add(sender)
        if not directed:
            senders[sender].add(receiver)
    if not any(senders):
        raise InputError(f"{path} lists no edges. Write two client ids a row.")
    return [ids - {client} for client, ids in enumerate(senders)]


def _reseated(graph: Neighbourhoods, rng: Generator) -> Neighbourhoods:
    client_at = rng.permutation(len(graph))
    return [client_at[list(graph[seat])] for seat in np.argsort(client_at)]
