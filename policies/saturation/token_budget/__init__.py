"""The default gate. `gate` has the hooks; `engine`, `memory` and `pace` learn each replica."""

from policies.saturation.token_budget.gate import TokenBudget

__all__ = ["TokenBudget"]
