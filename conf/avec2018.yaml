# Ren, Han, Cummins, Kong, Plumbley and Schuller (2019): mania level from chunk networks and bag pooling.
# Three networks x six widths x four rules x single and ensemble. See docs/reference/papers.md.
choose_on: dev  # each system's width; without a dev set, on inner folds
inner_folds: 2

front_ends:
  chunks: {mfcc_config: conf/mfcc_chunks.conf, first_coefficient: 1, deltas: 0, voiced_only: false}

# Sizes, the schedule and the snapshots are the defaults, which are the paper's.
networks:
  dnn: {architecture: dnn, width: [1, 2, 4, 8, 16, 32], predicts: class}
  gru: {architecture: gru, width: [1, 2, 4, 8, 16, 32], predicts: class}
  cnn: {architecture: cnn, width: [1, 2, 4, 8, 16, 32], predicts: class}

systems:
  cnn-max: {input: cnn, pooling: max, ensemble: false}
  cnn-histogram: {input: cnn, pooling: histogram, ensemble: false}
  cnn-mean: {input: cnn, pooling: mean, ensemble: false}
  cnn-weighted: {input: cnn, pooling: weighted, ensemble: false}
  dnn-max: {input: dnn, pooling: max, ensemble: false}
  dnn-histogram: {input: dnn, pooling: histogram, ensemble: false}
  dnn-mean: {input: dnn, pooling: mean, ensemble: false}
  dnn-weighted: {input: dnn, pooling: weighted, ensemble: false}
  gru-max: {input: gru, pooling: max, ensemble: false}
  gru-histogram: {input: gru, pooling: histogram, ensemble: false}
  gru-mean: {input: gru, pooling: mean, ensemble: false}
  gru-weighted: {input: gru, pooling: weighted, ensemble: false}

  cnn-max-ensemble: {input: cnn, pooling: max, ensemble: true}
  cnn-histogram-ensemble: {input: cnn, pooling: histogram, ensemble: true}
  cnn-mean-ensemble: {input: cnn, pooling: mean, ensemble: true}
  cnn-weighted-ensemble: {input: cnn, pooling: weighted, ensemble: true}
  dnn-max-ensemble: {input: dnn, pooling: max, ensemble: true}
  dnn-histogram-ensemble: {input: dnn, pooling: histogram, ensemble: true}
  dnn-mean-ensemble: {input: dnn, pooling: mean, ensemble: true}
  dnn-weighted-ensemble: {input: dnn, pooling: weighted, ensemble: true}
  gru-max-ensemble: {input: gru, pooling: max, ensemble: true}
  gru-histogram-ensemble: {input: gru, pooling: histogram, ensemble: true}
  gru-mean-ensemble: {input: gru, pooling: mean, ensemble: true}
  gru-weighted-ensemble: {input: gru, pooling: weighted, ensemble: true}

final: dnn-weighted-ensemble  # the paper's best
