"""Run folders of any length, without training."""

import json

import numpy as np

from softrl_jax.data.writing import write_json

HOSTILE = "</title></style></svg>\"'><script>window.ran=1</script><img src=x onerror=window.ran=1>{{7*7}}$x$\u202e<!--"
KINDS = "format", "length", "facts"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def metrics(steps, seed=0, kinds=KINDS, **more):
    draws = np.random.default_rng(seed)
    for step in range(1, steps + 1):
        skill, noise = 0.3 + 0.5 * step / steps, draws.normal(0, 0.03, 8).tolist()
        row = {"reward": skill + noise[0], "reward_checklist": skill + noise[1], "reward_brevity": -3 + noise[2]}
        row |= {"tied_groups": 0.2 + noise[3], "finished": 0.8 + noise[4], "missing_verdicts": abs(noise[5])}
        row |= {"entropy": 2 - skill + noise[6], "grad_norm": 0.5 + noise[7], "completion_length": 200 * skill}
        row |= {"judge_requests": 64, "judge_prompt_tokens": 30_000, "judge_completion_tokens": 500, "loss": noise[0]}
        row |= {f"criterion_pass/{kind}": skill * (n + 1) / len(kinds) for n, kind in enumerate(kinds)}
        if step % max(steps // 10, 1) == 0:
            row |= {"held_out_reward": skill - 0.05, "verifier_item_pass": skill}
        yield {**row, **more, "phase": "grpo", "step": step}


def group(step, text="Rain taps the roof.", prompt="Write a line about rain.", size=4, kinds=KINDS, words="It does."):
    def reply(n):
        verdicts = [
            {"criterion": f"Is the {kind} right?", "kind": kind, "passed": k < n, "score": None, "judge_text": words}
            for k, kind in enumerate(kinds)
        ]
        scores = {"reward": n / size, "advantage": n - (size - 1) / 2, "rewards": {"checklist": n / size}}
        return {"text": f"{text} ({n})", "finished": n > 0, "tokens": 7, "extra": {}, "verdicts": verdicts, **scores}

    return {"step": step, "prompt": prompt, "completions": [reply(n) for n in range(size)]}


def run_folder(folder, rows=(), groups=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"recipe": "rewards", "seed": 0, "grpo": {"steps": 10_000}, **config}
    write_json(folder / "config.json", {"format_version": 2, "config": config, "devices": ["cpu"]})
    write_rows(folder / "metrics.jsonl", rows)
    write_rows(folder / "completions.jsonl", groups)
    return folder


def hostile_run(folder, steps=30, **config):
    groups = [group(step, HOSTILE + "\ud800\0", HOSTILE, kinds=[HOSTILE], words=HOSTILE) for step in (1, steps)]
    groups[1]["completions"][0] |= {"extra": {HOSTILE: [HOSTILE]}, "rewards": {HOSTILE: None}}
    named = dict.fromkeys([HOSTILE, f"reward_{HOSTILE}", f"{HOSTILE}_accuracy"], 0.5)
    run_folder(folder, metrics(steps, kinds=[HOSTILE], **named), groups, **config)
    write_rows(folder / "samples.jsonl", [{"prompt": HOSTILE + "?", "response": HOSTILE, "rewards": {HOSTILE: 1.0}}])
    write_json(folder / "results.json", {"before": {HOSTILE: 0.1}, "after": {HOSTILE: 0.2}, HOSTILE: HOSTILE})
    return folder
