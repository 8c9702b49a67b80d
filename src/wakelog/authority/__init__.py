"""Who may allow what: people, policy, and the answers to approvals."""
