"""Turns the options that choose a job's node into the names and labels that a stage asks for."""

from collections.abc import Sequence

from slacktide._formats.text import quoted
from slacktide._rpc.connection import Connection
from slacktide._slurm import cluster
from slacktide._slurm.request import SlurmRequest
from slacktide.errors import InvalidInput
from slacktide.results import NodeStatus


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
    require = {name: _model(nodes, name, model) for name, model in request.models.items()}
    labels = sorted({pair for node in nodes for pair in node.labels.items()})
    for feature in constraint.replace(",", "&").split("&") if constraint else ():
        matching = (pair for pair in labels if feature == cluster.feature(*pair))
        if not (label := next(matching, None)) or require.setdefault(*label) != label[1]:
            raise InvalidInput(
                f"--constraint: no node has {quoted(constraint)}. `sinfo -o %f` lists features "
                "to join with &, and --constraint= on the command line drops the script's"
            )
    return require


def _model(nodes: Sequence[NodeStatus], resource: str, wanted: str) -> str:
    """The model as the nodes spell it."""
    models = sorted({model for node in nodes if (model := cluster.model(node, resource))})
    for model in (wanted, *models):
        if model in models and model.lower() == wanted.lower():
            return model
    raise InvalidInput(
        f"no node has a {resource} of the model {quoted(wanted)}: leave the model out, pick one "
        f"from `sinfo -o %G`, or start the agents that have it with --label {resource}={wanted}"
    )
