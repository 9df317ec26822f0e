"""`tflaunch worker`: one worker under a TF_CONFIG that another system made, which also replaces lost machines.

Each has its own agent and fork server. Rank 0 leads: it runs the policy and keeps the journal, and the others follow
over a connection that they open to its port before TensorFlow takes that port.
"""
