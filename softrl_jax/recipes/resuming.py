"""The config that a stored run goes on with."""

import logging

from ml_collections import ConfigDict

from softrl_jax.recipes import settings
from softrl_jax.training import migrations
from softrl_jax.training.identity import record_of_work


def as_started(config: ConfigDict, workdir: str) -> ConfigDict:
    """Where a default has changed since the run in `workdir` began, `config` is given the run's own value."""
    target = config.get("base", config)
    record = record_of_work(workdir)
    current = settings.flatten(target)
    for key, value in migrations.kept_values(record).items() if record else ():
        if current.get(key, value) != value:
            logging.getLogger(__name__).info("%s stays %r, as it was when this run began", key, value)
            settings.change(target, {key: value})
    return config
