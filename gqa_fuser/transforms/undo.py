"""Take the moves of each token order out of a model again.

They are recognised by what they compute, so another tool may have renamed them. Unless as many are found as the model's
annotations count, the model stays as it is, and its layers are then refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorShapeProto

from gqa_fuser.analysis.derive import derive_rewritten
from gqa_fuser.analysis.inference import Facts
from gqa_fuser.analysis.size import Size
from gqa_fuser.decompositions.export_formula import has_interrupted_adapters
from gqa_fuser.graph.edit import merged
from gqa_fuser.graph.fusion import Trait
from gqa_fuser.graph.index import Node, Tensor, in_order
from gqa_fuser.graph.model import Model
from gqa_fuser.graph.refusal import Code, Refuse, attempt
from gqa_fuser.runtime.gqa import Gqa
from gqa_fuser.transforms.compact import CompactOrder
from gqa_fuser.transforms.lm_head import find_heads, selections_before, with_tokens_declared

Moves = dict[Node, Tensor]  # each node that moves tokens, with the tensor that has them in the order before


def _without(facts: Facts, moves: Moves) -> Model:
    """The model in which each move's source stands for its result."""
    names: dict[Tensor, Tensor] = {}
    for node, source in moves.items():
        keeps_the_result = source.name.endswith(CompactOrder.suffix) or node.output.is_output
        names |= {source: node.output} if keeps_the_result else {node.output: source}
    return merged(facts.index, moves, names).renamed({old.name: new.name for old, new in names.items()})


def _shortened_lengths(layer: Node) -> Moves:
    """A layer's lengths are written with a Cast at their end. A Sub after that takes tokens off them."""
    gqa = Gqa.read(layer)
    producers = [tensor.producer for tensor in (gqa.seqlens_k, gqa.query_seqlens) if tensor]
    return {node: node.required(0) for node in producers if node and node.op == "Sub"}


def _gathered_rows(facts: Facts, node: Node | None, tokens: Size) -> Tensor | None:
    """If the node gathers that many of a tensor's tokens for each row, at places that the mask gives: that tensor."""
    signature = facts.signature
    if node is None or node.op != "Gather" or signature.mask not in facts.reads(node.required(1)):
        return None
    flattening = node.required(0).producer
    is_by_row = facts[node.required(1)].shape == (signature.batch, tokens)
    return flattening.required(0) if is_by_row and flattening and flattening.op in ("Flatten", "Reshape") else None


def without_compaction(facts: Facts) -> Model:
    """The layers can then be lifted as what they stand for, but the model cannot be run."""
    fusion = facts.fusion
    moves = {}
    for node in facts.index.nodes() if fusion and fusion.moves else ():
        source = _gathered_rows(facts, node, facts.signature.new)
        if source and facts[source].shape == facts[node.output].shape and not facts.is_data(node.required(1)):
            moves[node] = source
    if not moves or fusion is None or len(moves) != fusion.moves:
        return facts.index.model
    return _without(facts, moves).annotated(moves=0)


def without_packing(facts: Facts) -> Model:
    fusion = facts.fusion
    moves: Moves = {}
    for node in facts.index.nodes() if fusion and fusion.skips else ():
        if facts.fused.has(node, Trait.COMPACT):
            moves |= _shortened_lengths(node)
        elif node.op == "GatherND" and _packs_or_unpacks(facts, node):
            moves[node] = node.required(0)
    if not moves or fusion is None or len(moves) != fusion.skips:
        return facts.index.model
    return _without_trait(_without(facts, moves), Trait.PACKED).annotated(skips=0)


def _packs_or_unpacks(facts: Facts, node: Node) -> bool:
    """True if the node gathers between the tokens of the rows and a list whose length only the mask's values tell."""
    signature = facts.signature
    ends = {(facts[tensor].shape or ())[:2] for tensor in (node.required(0), node.output)}
    is_listed = any(end[1:] == (None,) for end in ends)
    places = node.required(1)
    is_by_the_mask = signature.mask in facts.reads(places) and not facts.is_data(places)
    return (signature.batch, signature.new) in ends and is_listed and is_by_the_mask


def without_last_token(facts: Facts, for_counted_masks: bool = False) -> Model:
    """The model with the logits of all tokens, if its selection stands in the way of writing the layers again.

    It does if it counts on a mask with spare room or, with `for_counted_masks`, is to. It also does if some layers take
    one token only, or if it lies among a layer's adapters. Any other selection is right for every form, and stays.
    """
    fusion = facts.fusion
    model = facts.index.model
    if fusion is None or facts.signature.new == 1:
        return model
    has_other_masks = fusion.is_counted or (for_counted_masks and fusion.selections > 0)
    if not (has_other_masks or fusion.has(Trait.ONE_TOKEN) or has_interrupted_adapters(facts)):
        return model
    with attempt("to undo the selection of the last token"):
        heads = find_heads(facts, 1)
        selections = _selections(facts, [node for head in heads for node in selections_before(facts, head.hidden)])
        # Record format 2 has no count. A counted model can have no such selection but ours.
        if len(selections) != (fusion.selections or len(selections)):
            raise Refuse(Code.NO_MATCH, "another tool has changed the selections")
        for layer in (node for node in facts.fused.layers if facts.fused.has(node, Trait.ONE_TOKEN)):
            selections |= _shortened_lengths(layer) | _selected_bias(facts, layer)
        whole = _without(facts, selections).annotated(selections=0)
        whole = with_tokens_declared(whole, heads, _declared_tokens(facts))
        # The shapes now have to show the logits of all tokens. They do not if a Reshape was written for just one.
        find_heads(derive_rewritten(whole, facts), facts.signature.new)
        return _without_trait(whole, Trait.ONE_TOKEN)
    return model


def _selections(facts: Facts, of_data: Sequence[Node]) -> Moves:
    """`of_data` are the nodes that select activations. Others use the same places, for positions or angles."""
    if facts.signature.mask is None:
        slices = [node for node in facts.index.nodes() if node.op == "Slice" and _takes_the_last_slot(facts, node)]
        moves = {node: node.required(0) for node in slices}
    else:
        gathers = {reader for node in of_data for places in node.reads[1:2] for reader in places.consumers}
        moves = {node: source for node in in_order(gathers) if (source := _gathered_rows(facts, node, 1))}
    if not of_data or not moves.keys() >= set(of_data) or facts.quantizes_activations:
        raise Refuse(Code.NO_MATCH, "the token is not selected as gqa-fuser does it")
    layers = [node for node in facts.fused.layers if facts.fused.has(node, Trait.ONE_TOKEN)]
    biases = {source for layer in layers for source in _selected_bias(facts, layer).values()}
    return {node: source for node, source in moves.items() if source not in biases}


def _takes_the_last_slot(facts: Facts, node: Node) -> bool:
    cuts = facts.slices(node)
    dims = facts[node.required(0)].shape or ()
    return len(cuts) == 1 and cuts[0][1] == -1 and cuts[0][3] == 1 and dims[cuts[0][0]] == facts.signature.new


def _selected_bias(facts: Facts, layer: Node) -> Moves:
    """The node that gives a layer for one token its row of the bias."""
    bias = Gqa.read(layer).attention_bias
    node = bias.producer if bias else None
    if node is None:
        return {}
    source = node.required(0) if node.op == "Slice" else _gathered_rows(facts, node.required(0).producer, 1)
    if source is None:
        raise Refuse(Code.NO_MATCH, "the bias is not selected as gqa-fuser does it")
    return {node: source}


def _declared_tokens(facts: Facts) -> TensorShapeProto.Dimension:
    tokens = facts.signature.tokens
    declared = next(value for value in facts.index.model.proto.graph.input if tokens and value.name == tokens.name)
    dims = declared.type.tensor_type.shape.dim
    return dims[1] if len(dims) > 1 else TensorShapeProto.Dimension()


def _without_trait(model: Model, trait: Trait) -> Model:
    """A layer that took one token needed no compaction, and now has it again if its form does."""
    assert model.fusion
    layers = []
    for layer in model.fusion.layers:
        is_compact = layer.form and layer.form.padding == "compact" and Trait.IGNORES_MASK not in layer.traits
        is_regained = trait is Trait.ONE_TOKEN and is_compact and model.fusion.has(Trait.COMPACT)
        traits = [Trait.COMPACT if each is trait else each for each in layer.traits if each is not trait or is_regained]
        layers.append(replace(layer, traits=tuple(traits)))
    return model.annotated(layers=tuple(layers))
