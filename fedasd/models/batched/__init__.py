"""The batched trainer: many PyTorch models of one architecture that advance in the same step.

`ModelSlots` holds a fixed number of models on the device. `split_into_chunks` assigns models to
the slots, and each `Chunk` yields their minibatches. Every tensor's shape depends on the network
and on the model's row count only, never on the other models. Kernels round differently for
different shapes, so this is what makes a result independent of which sites share a process.
"""
