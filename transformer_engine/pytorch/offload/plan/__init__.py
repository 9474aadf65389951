"""Plain records in, a plan out. Nothing here has state or imports torch.

``policy`` turns a measured pass into ``records``, and asks the user's ``Goal`` for a plan. The goal
calls ``planner``, which scores its candidates with ``cost_model``.
"""
