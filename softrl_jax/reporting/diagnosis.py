"""Says in plain words when training cannot work, and what to try. A healthy run gets no finding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.reporting import trends
from softrl_jax.reporting.series import Curves, Series, by_phase, is_benchmark

_NEARLY_ALL = 0.9
_NEAR_THE_TOP = 0.85  # Of a reward's range.
_FEWEST_ROWS = 5
_WINDOW = 20, 100  # "Recent" is the last half of the rows, within these bounds.
_LOW_ENTROPY = 0.05  # Nats a token.
_ONE_REPLY = 0.1  # Nats a reply. Below it, nine samples in ten are the same reply.
_SMALLEST_FALL = 0.05  # Of a share, or of the size of any other figure.
_PARTS = ("held_out_reward_", "validation_reward_")
_HELD_OUT = {
    "oracle_item_pass": "the rules' pass rate on held-out prompts",
    "validation_oracle_item_pass": "the rules' pass rate on validation prompts",
    "validation_accuracy": "the validation accuracy",
    "held_out_reward": "the reward on held-out prompts",
    "validation_reward": "the reward on validation prompts",
    "oracle_reward": "the rules' pass rate on the same replies",
}


class Finding(NamedTuple):
    name: str  # "tied_groups", "cut_off", "entropy_collapse" or "reward_hacking".
    message: str


def diagnose(rows: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """What is wrong as of the last of one phase's metrics rows. The time that it takes grows with their number."""
    return [finding for curves in by_phase(rows).values() for finding in findings(curves)]


def findings(curves: Curves) -> list[Finding]:
    messages = {
        "tied_groups": _ties(curves),
        "cut_off": _cut_off(curves),
        "entropy_collapse": _entropy_collapse(curves),
        "reward_hacking": _reward_hacking(curves),
    }
    return [Finding(name, message) for name, message in messages.items() if message]


def _ties(curves: Curves) -> str | None:
    if "tied_groups" not in curves:
        return None
    tied = curves["tied_groups"]
    rewards = _rewards(curves)
    never_moved = all(np.ptp(values) == 0 for values in rewards)
    if len(tied.values) < 2 * _FEWEST_ROWS and not never_moved:  # A step may be a single group.
        return None
    if not _nearly_all(tied.values) or _is_improving(curves):
        return None
    had_signal = tied.values[:_FEWEST_ROWS].mean() < _NEARLY_ALL or any(map(_has_climbed, rewards))
    if had_signal and _is_solved(curves):
        return None
    fact = f"Nearly all groups tie: in {_recent(tied.values).mean():.0%} of them {_when(tied)}"
    if "missing_rewards" in curves and (missing := _recent(curves["missing_rewards"].values).mean()) > 0.5:
        return (
            f"{fact}, no reply was ranked above another, because {missing:.0%} of the rewards are missing. "
            "Find out why the reward or the judge gives no score."
        )
    level = f" The mean reward is {_recent(curves['reward'].values).mean():.3g}." if "reward" in curves else ""
    return (
        f"{fact}, every reply got the same reward, and a tied group teaches nothing.{level} If replies all fail, "
        "check that the reward can read them, give partial credit, or use easier prompts. If they all pass, use "
        "harder prompts. If they are all alike, raise the temperature or the group size."
    )


def _cut_off(curves: Curves) -> str | None:
    if "finished" not in curves or not _nearly_all(cut := 1 - curves["finished"].values):
        return None
    return (
        f"Nearly all replies are cut off: {_recent(cut).mean():.0%} of them {_when(curves['finished'])} reached the "
        "token limit, so the reward sees unfinished text. Raise max_new_tokens, ask for shorter replies, or check "
        "that the model has the right chat template and can end its turn."
    )


def _entropy_collapse(curves: Curves) -> str | None:
    if "entropy" not in curves or len(entropy := curves["entropy"].values) < 2 * _FEWEST_ROWS:
        return None
    start = entropy[:_FEWEST_ROWS].mean()
    recent = _recent(entropy)
    recent = recent[len(recent) // 2 :]
    if np.quantile(recent, 0.9) > _LOW_ENTROPY:
        return None
    length = _recent(curves["completion_length"].values).mean() if "completion_length" in curves else np.inf
    is_one_reply = recent.mean() * length < _ONE_REPLY
    # Most tokens of a puzzle's answer are forced, so a model that is good at puzzles has little entropy a token.
    has_fallen = recent.mean() < start / 5 and "solve" not in curves
    if not (is_one_reply or has_fallen) or _is_improving(curves) or _is_solved(curves):
        return None
    return (
        f"Entropy has collapsed: it is {recent.mean():.2g} nats a token, against {start:.2g} at the start, and the "
        "reward is not rising. The model hardly tries anything new. Start again with a lower learning rate, a "
        "higher temperature, a KL penalty (beta) or an entropy bonus."
    )


def _reward_hacking(curves: Curves) -> str | None:
    for name in _held_out_names(curves):
        steps, values = curves[name]
        # A held-out reward is taken to be as noisy as the same reward on one training batch.
        twin = name.removeprefix("held_out_").removeprefix("validation_")
        noise = trends.scatter(curves[twin].values) if twin != name and twin in curves else 0.0
        if not (fall := trends.fall_from_peak(values, noise)):
            continue
        peak, last = fall
        high = values[peak].mean()
        low = values[last].mean()
        if high - low < _SMALLEST_FALL * (1 if trends.is_share(values) else max(abs(high), abs(low))):
            continue
        if name.startswith(_PARTS) and low > high * 2 / 3:  # One reward may give a little way to the others.
            continue
        if climb := _climb(curves, steps[peak][0], steps[-1]):
            return (
                f"{climb} while {_HELD_OUT.get(name, name)} fell from {high:.3g} to {low:.3g} between steps "
                f"{steps[peak][0]:,.0f} and {steps[-1]:,.0f}. The model may be gaming its reward, or overfitting its "
                "prompts. Read the replies with the highest advantage, audit the judge, and prefer an earlier "
                "checkpoint."
            )
    return None


def _held_out_names(curves: Curves) -> Iterable[str]:
    """The figures that training does not optimise, and in which more is better. The most trustworthy come first."""
    yield from filter(is_benchmark, curves)
    yield from (name for name in _HELD_OUT if name in curves)
    yield from (name for name in curves if name.startswith(_PARTS) and trends.is_share(curves[name].values))


def _climb(curves: Curves, since: float, until: float) -> str | None:
    """In words, a score that has climbed by the step `until`, and has not fallen back after the step `since`."""
    for name, words in (("reward_checklist", "The judge's score"), ("reward", "The training reward")):
        if name not in curves:
            continue
        values = curves[name].values[curves[name].steps <= until]
        width = min(max(len(values) // 4, 2), _WINDOW[1])
        first = values[: max(width // 3, 2)]
        last = values[-width:]
        at_peak = curves[name].values[curves[name].steps >= since][:width]
        # A fast climb is most of the variance of the first steps, so the noise is measured over the whole run.
        if trends.is_higher(last, first, trends.scatter(values)) and not trends.is_higher(at_peak, last):
            return f"{words} has climbed from {first.mean():.3g} to {last.mean():.3g},"
    return None


def _recent(values: np.ndarray) -> np.ndarray:
    return values[-int(np.clip(len(values) // 2, *_WINDOW)) :]


def _when(series: Series) -> str:
    steps = _recent(series.steps)
    return f"in steps {steps[0]:,.0f} to {steps[-1]:,.0f}"


def _nearly_all(shares: np.ndarray) -> bool:
    """Whether the recent shares are high, by more than a small batch's luck."""
    recent = _recent(shares)
    if len(recent) < _FEWEST_ROWS:
        return False
    error = recent.std(ddof=1) / np.sqrt(len(recent))
    return bool(recent.mean() >= _NEARLY_ALL and recent.mean() - 3 * error >= _NEARLY_ALL - 0.05)


def _rewards(curves: Curves) -> list[np.ndarray]:
    """Each reward unscaled. Their mixture may be normalised or rescaled, and then does not show progress."""
    names = [name for name in curves if name in ("solve", "order") or name.startswith("reward_")]
    return [curves[name].values for name in names or ["reward"] if name in curves]


def _is_improving(curves: Curves) -> bool:
    """Lately, or slowly over a longer stretch."""
    for values in _rewards(curves):
        longer = values[-min(len(values) // 2, 4 * _WINDOW[1]) :]
        if trends.is_rising(longer) or trends.is_rising(longer[-_WINDOW[1] :]):
            return True
    return False


def _has_climbed(values: np.ndarray) -> bool:
    return bool(_recent(values).mean() - values[:_FEWEST_ROWS].mean() > np.ptp(values) / 2)


def _is_solved(curves: Curves) -> bool:
    """Whether the rewards are as high as they go. Ties and low entropy are then what success looks like."""
    if "solve" in curves:
        return _is_at_the_top(curves["solve"].values)
    rewards = _rewards(curves)
    if rewards and all(map(_is_at_the_top, rewards)):
        return True
    # One of several may have a top below 1, or a negative weight, so their sum decides, unless one was never earned.
    if len(rewards) < 2 or "reward" not in curves or any(not values.any() for values in rewards):
        return False
    return _is_at_the_top(curves["reward"].values)


def _is_at_the_top(values: np.ndarray) -> bool:
    """A reward that stays within 0 and 1 is taken to reach 1, and any other to reach its best step's mean."""
    recent = _recent(values)
    bottom, top = (0, 1) if trends.is_share(values) else (values.min(), values.max())
    return bool(recent[len(recent) // 2 :].mean() >= bottom + _NEAR_THE_TOP * (top - bottom) - 1e-6)
