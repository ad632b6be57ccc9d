"""Networks on short chunks of frames, and the rules that pool their outputs over a bag.

A bag is the speech that has one rating, as a frame matrix (time, dims). A chunk is `width` consecutive frames of a bag,
and its embedding is the last hidden layer's output. A snapshot is a copy of the weights at one training step; snapshots
form an ensemble. `fast_cnn`, `sliding_cnn` and `winograd` only compute the CNN of `networks` faster on a CPU.
"""
