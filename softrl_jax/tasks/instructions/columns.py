"""The rule-checked constraints that some data sets attach to their prompts."""

from softrl_jax.data.rows import Row, without_padding
from softrl_jax.errors import UserError
from softrl_jax.tasks.instructions import rules, wording


class UnknownInstruction(UserError):
    """An instruction id that has no checker."""


def constraints_of(row: Row) -> tuple[rules.Constraint, ...]:
    """From IFEval's columns, or from `ground_truth` as IF_multi_constraints writes it. Other rows have none."""
    if row.find("instruction_id_list"):
        kinds = row.structured("instruction_id_list")
        arguments = row.structured("kwargs")
    elif "instruction_id" in str(row.cells.get("ground_truth")):
        truth = row.structured("ground_truth")
        truth = truth[0] if isinstance(truth, list) else truth
        if not isinstance(truth, dict):
            raise UserError(f"{row.where}: 'ground_truth' must be an object with 'instruction_id' and 'kwargs'")
        kinds = truth.get("instruction_id")
        arguments = truth.get("kwargs")
    else:
        return ()
    if not isinstance(kinds, list) or not isinstance(arguments, list) or len(kinds) != len(arguments):
        raise UserError(f"{row.where}: instruction ids and kwargs must be lists of one length")
    if unknown := [kind for kind in kinds if kind not in rules.RULES]:
        raise UnknownInstruction(f"{row.where}: unknown instruction id '{unknown[0]}'; only IFEval's 25 have checkers")
    try:
        cleaned = [rules.clean_arguments(*pair) for pair in zip(kinds, without_padding(arguments), strict=True)]
    except ValueError as error:
        raise UserError(f"{row.where}: {error}") from None
    return tuple(map(wording.constraint, kinds, cleaned, strict=True))
