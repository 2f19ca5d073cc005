"""Turns the options that choose a job's node into the names and labels that a stage asks for."""

from collections.abc import Sequence

from slacktide._formats.gpu_models import GPU, labels_meant
from slacktide._formats.text import quoted
from slacktide._rpc.connection import Connection
from slacktide._slurm import cluster
from slacktide._slurm.request import SlurmRequest, interpret, node_range
from slacktide.errors import InvalidInput
from slacktide.results import NodeStatus


def spread(connection: Connection, request: SlurmRequest) -> SlurmRequest:
    """Gives tasks that fit on no node the fewest nodes that hold them, if --nodes allows it."""
    most = min(node_range(request.given)[1] or request.tasks, request.tasks)
    if most <= request.nodes or request.only_nodes or "ntasks" not in request.given:
        return request
    nodes = [node for node in cluster.nodes(connection) if node.name not in request.exclude_nodes]
    for count in range(request.nodes, min(most, len(nodes)) + 1):
        wider = interpret(request.given | {"nodes": str(count)})
        if sum(_holds(node, wider) for node in nodes) >= count:
            return wider
    return request


def _holds(node: NodeStatus, request: SlurmRequest) -> bool:
    return (
        max(node.cores, node.peak_cores) >= request.cores
        and node.memory_bytes >= (request.memory_bytes or 0)
        and all(node.resources.get(name, 0) >= n for name, n in request.resources.items())
    )


def required_labels(connection: Connection, request: SlurmRequest) -> dict[str, str]:
    """Refuses a request for a node, a feature or a model that the cluster does not have."""
    constraint = request.given.get("constraint", "")
    if not (constraint or request.models or request.only_nodes):
        return {}
    nodes = cluster.nodes(connection)
    if request.only_nodes and {node.name for node in nodes}.isdisjoint(request.only_nodes):
        raise InvalidInput(
            f"--nodelist: there is no node {quoted(request.only_nodes[0])}. `sinfo -N` lists "
            "them, and --nodelist= on the command line drops the script's"
        )
    require: dict[str, str] = {}
    for name, model in request.models.items():
        require |= _model(nodes, name, model)
    labels = sorted({pair for node in nodes for pair in node.labels.items()})
    for feature in constraint.replace(",", "&").split("&") if constraint else ():
        matching = [pair for pair in labels if feature == cluster.feature(*pair)]
        meant = dict(matching[:1]) or _gpu_labels(nodes, feature)
        if not meant or any(require.setdefault(*label) != label[1] for label in meant.items()):
            raise InvalidInput(
                f"--constraint: no node has {quoted(constraint)}. `sinfo -o %f` lists features "
                "to join with &, and --constraint= on the command line drops the script's"
            )
    return require


def _gpu_labels(nodes: Sequence[NodeStatus], spelling: str) -> dict[str, str]:
    meant = (labels_meant(spelling, node.labels) for node in nodes if GPU in node.resources)
    return next(filter(None, meant), {})


def _model(nodes: Sequence[NodeStatus], resource: str, wanted: str) -> dict[str, str]:
    """The labels that state the model, as the nodes spell them."""
    models = sorted({model for node in nodes if (model := cluster.model(node, resource))})
    for model in (wanted, *models):
        if model in models and model.lower() == wanted.lower():
            return {resource: model}
    if resource == GPU and (meant := _gpu_labels(nodes, wanted)):
        return meant
    raise InvalidInput(
        f"no node has a {resource} of the model {quoted(wanted)}: leave the model out, pick one "
        f"from `sinfo -o %G`, or start the agents that have it with --label {resource}={wanted}"
    )
