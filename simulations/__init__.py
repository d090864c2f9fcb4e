"""Planning, simulated trials, privacy audits and attacks.

Imports are lazy, so that a plan does not load the trials, nor the demo's clients numpy.
"""

lazy from aggregator.tabular.population import from_csv, from_table
lazy from aggregator.tabular.privacy_parameters import Odds
lazy from aggregator.tabular.randomizing import randomize_table

lazy from .curator import BudgetExceeded, Curator, Laplace
lazy from .planning.planner import plan
lazy from .planning.settings import with_helper
lazy from .plots import attack_plot, simulation_plots
lazy from .population import made_up
lazy from .privacy_audit.attacks import averaging, poisoning, reconstruction
lazy from .privacy_audit.auditor import audit
lazy from .trials.simulation import by_devices, compare, simulate

__all__ = [
    "BudgetExceeded",
    "Curator",
    "Laplace",
    "Odds",
    "attack_plot",
    "audit",
    "averaging",
    "by_devices",
    "compare",
    "from_csv",
    "from_table",
    "made_up",
    "plan",
    "poisoning",
    "randomize_table",
    "reconstruction",
    "simulate",
    "simulation_plots",
    "with_helper",
]
