"""The one queue of a cluster: what jobs claim, the policy, and the actor that applies it."""
