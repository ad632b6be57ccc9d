# Ren's networks at width 16 in float32 and in bfloat16, on a short schedule. Run it with several seeds.
inner_folds: 2

front_ends:
  chunks: {mfcc_config: conf/mfcc_chunks.conf, first_coefficient: 1, deltas: 0, voiced_only: false}

networks:
  dnn-32: &short
    architecture: dnn
    precision: float32
    members: folds
    steps: 800
    decay_every: 25
    first_snapshot: 800
    snapshots: 1
    chunk_step: 8
  gru-32: {<<: *short, architecture: gru}
  cnn-32: {<<: *short, architecture: cnn}
  dnn-16: {<<: *short, precision: bfloat16}
  gru-16: {<<: *short, precision: bfloat16, architecture: gru}
  cnn-16: {<<: *short, precision: bfloat16, architecture: cnn}

systems:
  dnn-32: {input: dnn-32}
  dnn-16: {input: dnn-16}
  gru-32: {input: gru-32}
  gru-16: {input: gru-16}
  cnn-32: {input: cnn-32}
  cnn-16: {input: cnn-16}
