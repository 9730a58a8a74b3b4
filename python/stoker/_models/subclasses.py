"""What torch does for tensor subclasses and selective checkpoints, below autograd."""

from __future__ import annotations

from typing import Any

from stoker._models.base import refuse


def dispatch(operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Gives an operator to each class of wrapper among its operands in turn, until one takes it."""
    groups = [value if type(value) in (tuple, list) else [value] for value in (*args, *keywords.values())]
    kinds: list[Any] = []
    for kind in [type(item) for group in groups for item in group]:
        if hasattr(kind, "__tensor_flatten__") and kind not in kinds:
            # A subclass goes before its bases.
            bases = [position for position, other in enumerate(kinds) if issubclass(kind, other)]
            kinds.insert(bases[0] if bases else len(kinds), kind)
    for kind in kinds:
        made = kind.__torch_dispatch__(operator, tuple(kinds), args, keywords)
        if made is not NotImplemented:
            return made
    refuse("a wrapper subclass declines an operator")


def facts_of_mesh(mesh: Any) -> Any:
    """All that decides which collectives are made on it, and which shards this rank has."""
    return mesh.device_type, mesh.shape, mesh.mesh_dim_names, mesh.get_coordinate(), mesh._dim_group_names


class _Policy:
    def __init__(self, policy: Any) -> None:
        # No plan can rebuild a model, so holding one keeps this from reaching eager code.
        self.policy, self.reader = policy, policy_of

    def __enter__(self) -> None:
        refuse("the contexts of a selective checkpoint are entered by hand")

    def __exit__(self, *_: object) -> None: ...


def selective_contexts(_torch: Any, policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> Any:
    return _Policy(policy_fn_or_list), None


def no_contexts(_torch: Any) -> Any:
    return _Policy(None), None


def call_checkpointed(torch: Any, decorated: Any, /, *args: Any, **keywords: Any) -> Any:
    """For a function that `checkpoint` has decorated."""
    if any([name in decorated.checkpoint_kwargs for name in keywords]):
        refuse("a checkpointed function takes a keyword that checkpoint has too")
    return torch.utils.checkpoint.checkpoint(decorated.function, *args, **decorated.checkpoint_kwargs, **keywords)


def policy_of(contexts: Any) -> Any:
    if type(contexts[0]) is not _Policy:
        refuse("a checkpoint has contexts of its own")
    return contexts[0].policy


def is_saved(torch: Any, policy: Any, operator: Any, args: Any, keywords: dict[str, Any], result: Any) -> bool:
    if isinstance(policy, list):
        return operator in policy
    context = torch.utils.checkpoint.SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result
    choice = policy(context, operator, *args, **keywords)
    return choice if isinstance(choice, bool) else not choice.name.endswith("RECOMPUTE")
