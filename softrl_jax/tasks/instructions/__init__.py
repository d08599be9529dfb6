"""Checkable instructions: IFEval's 25 rules, their wording, and a generator of prompts."""
