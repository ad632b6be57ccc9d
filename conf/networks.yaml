# The default's systems, and small chunk networks. The demo runs this, so that it passes through every stage.
# On the real corpora of docs/results.md the networks did not improve accuracy, which is why the default has none.
extends: conf/default.yaml
keep_systems: all  # to score with each, and compare their timelines

front_ends:
  chunks: {mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 0, voiced_only: false}

# Far fewer units and training steps than in the paper. Each ensemble consists of the inner folds' networks.
networks:
  dnn: &small
    front_end: chunks
    architecture: dnn
    members: folds
    balanced: true
    size: 0.125
    steps: 300
    first_snapshot: 300
    snapshots: 1
    batch_size: 64
    learning_rate: 0.005
    decay_every: 20
    chunk_step: 8
  gru: {<<: *small, architecture: gru}
  cnn: {<<: *small, architecture: cnn}
  attention: {<<: *small, attention_chunks: 16, batch_size: 256, learning_rate: 0.002}

systems:
  dnn: {input: dnn, pooling: [max, histogram, mean, weighted]}
  gru: {input: gru, pooling: mean}
  cnn: {input: cnn, pooling: mean}
  attention: {input: attention, pooling: attention}
