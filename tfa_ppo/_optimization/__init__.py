"""Private building blocks of gradient-based training, shared by all agents.

An agent supplies a loss function, which maps a minibatch to a scalar loss and its metrics.

    training_batch, minibatches        validate, pad, shuffle and split the training data
    gradient_step                      runs the loop of optimizer steps over minibatches
    optimizer_step                     takes the single step of DQN, SAC and REINFORCE
    differentiation, optimizers        compute gradients, and apply them with any optimizer
    kl_step_controller                 scales the actor's steps by the measured KL divergence
    compilation, traced_functions      choose what XLA compiles, and cache one trace per shape
    attribute_tracker                  applies assignments between `train` calls to the traces
    numeric_checks, update_metrics     return errors and metrics from the graph
    replicas, all_reduce, strategies   reduce gradients across devices and workers
    overrides                          calls the methods that a subclass may override
"""
