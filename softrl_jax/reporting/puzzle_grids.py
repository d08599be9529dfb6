"""A puzzle's sample, laid out for a page."""

from collections.abc import Mapping
from typing import Any


def grids(sample: Mapping[str, Any]) -> dict[str, list[list[dict[str, Any]]]]:
    """A puzzle's cells as the solver and as the model filled them: value, move, and whether the value is right."""
    solution = [value for row in sample["solution"] for value in row]
    columns = len(sample["solution"][0])
    wanted = [cell for cell in sample["solver_order"] if cell >= 0]

    def grid(moves: Any) -> list[list[dict[str, Any]]]:
        filled: dict[int, dict[str, Any]] = {}
        for cell, value in moves:
            if cell in wanted and cell not in filled:
                move = len(filled) + 1
                filled[cell] = {
                    "value": value,
                    "move": move,
                    "late": move / len(wanted),
                    "wrong": value != solution[cell],
                }
        cells = [
            filled.get(cell, {"value": "?", "wrong": True} if cell in wanted else {"value": value})
            for cell, value in enumerate(solution)
        ]
        return [cells[start : start + columns] for start in range(0, len(cells), columns)]

    return {
        "Solver": grid((cell, solution[cell]) for cell in wanted),
        "Model": grid(zip(sample["cells"], sample["values"], strict=True)),
    }
