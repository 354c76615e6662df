"""Make one branch of an If node the whole of a model."""

from __future__ import annotations

from onnx import helper

from gqa_fuser.graph.edit import pruned
from gqa_fuser.graph.functions import rename
from gqa_fuser.graph.index import Scope
from gqa_fuser.graph.model import Model


def taking(branch: Scope) -> Model:
    """A copy of the model that always takes this branch of an If in its main graph, and has only what that needs."""
    assert branch.owner and branch.depth == 1
    choice = branch.owner.proto
    model = branch.index.model.copy()
    graph = model.proto.graph
    place = next(place for place, node in enumerate(graph.node) if node.output == choice.output)
    body = next(each.g for each in graph.node[place].attribute if each.name == branch.branch[-1])

    # A branch may reuse the names of the main graph. Those that it defines itself are set apart.
    own = {name: f"{name}/branch" for name in branch.tensors if name in branch.owner.scope.tensors}
    for node in body.node:
        rename(node, lambda name: own.get(name, name))
    for value in (*body.initializer, *body.value_info, *body.output):
        value.name = own.get(value.name, value.name)
    results = zip(body.output, choice.output, strict=True)
    copies = [helper.make_node("Identity", [inner.name], [outer]) for inner, outer in results if outer]

    graph.initializer.extend(body.initializer)
    graph.value_info.extend(body.value_info)
    graph.node.extend([*body.node, *copies])
    del graph.node[place]
    return pruned(model)
