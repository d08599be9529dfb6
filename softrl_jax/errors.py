"""The errors that a command reports as one line, without a traceback."""


class UserError(Exception):
    """Something the user can fix: a config, a file, a model name, a reward function."""


class StopTraining(UserError):
    """Training cannot go on, but the weights are sound: the loop saves a checkpoint before it stops."""
