"""The config that a stored run goes on with."""

import logging
from collections.abc import Container

from ml_collections import ConfigDict

from softrl_jax.recipes import settings
from softrl_jax.training import migrations
from softrl_jax.training.identity import record_of_work


def as_started(config: ConfigDict, workdir: str, given: Container[str]) -> ConfigDict:
    """Where a default has changed since the run in `workdir` began, `config` is given the run's own value.

    The keys that the user has `given` hold no defaults, whatever their values.
    """
    if not (record := record_of_work(workdir)):
        return config
    members = config.get("base", config)  # A sweep has keys of its own beside theirs.
    current = settings.flatten(config) | settings.flatten(members)
    defaults = {key: value for key, value in current.items() if key not in given and f"base.{key}" not in given}
    for key, value in migrations.kept_values(record, defaults).items():
        logging.getLogger(__name__).info("%s stays %r, as it was when this run began", key, value)
        settings.change(config if key in config else members, {key: value})
    return config
