# Senoussaoui, Sarria-Paja, Santos and Falk (2014): depression scores from i-vectors, video and fusion.
# See docs/reference/papers.md. Without video, the audio systems run and the rest are left out.
choose_on: dev  # without a dev set, on inner folds
size_to_data: true

front_ends:
  mfcc: {mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 2}

# Minimum divergence would whiten the i-vectors, and make PCA to 1 or 10 arbitrary.
extractors:
  iv64x80: {num_gauss: 64, ivector_dim: 80, min_divergence: false}
  iv16x80: {num_gauss: 16, ivector_dim: 80, min_divergence: false}
  iv16x150: {num_gauss: 16, ivector_dim: 150, min_divergence: false}
  sweep:
    num_gauss: [16, 32, 64, 128, 256, 512]
    ivector_dim: [40, 60, 80, 100, 150, 200]
    min_divergence: false

vectors:
  video: {kind: lgbp_top, planes: 1}  # or give precomputed ones: --vectors video=FILE

systems:
  # Table 2: is depression present?
  audio-classifier: {input: iv16x150, predicts: presence, learner: svm, kernel: rbf, sigma: 15, C: 1}
  video-classifier: {input: video, predicts: presence, learner: svm, kernel: rbf, sigma: 90, C: 340}

  # Tables 1, 3 and 4
  AO-S1: {input: iv64x80, pca: 10, learner: glm}
  AO-S2: {input: iv16x80, windows: true, pca: 57, learner: glm}
  AO-S3: {input: iv64x80, pca: 1, learner: glm, gate: audio-classifier}
  AV-S4: {input: iv64x80, pca: 3, learner: glm, gate: video-classifier}
  VO-S5: {input: video, pca: 62, standardise: false, learner: rvm}
  VO-S6: {input: video, standardise: false, learner: svr, epsilon: 0.001, C: 1, per_part: true}
  VO-S5-Freeform: {input: video, parts: [Freeform], pca: 38, standardise: false, learner: rvm}

  # The two-model systems with soft gates
  AO-S3-soft: {input: iv64x80, pca: 1, learner: glm, gate: audio-classifier, gate_mode: soft}
  AV-S4-soft: {input: iv64x80, pca: 3, learner: glm, gate: video-classifier, gate_mode: soft}

  # The paper's grid searches, repeated on your data. EXP/sweeps.tsv lists every candidate.
  AO-S1-sweep: {input: sweep, pca: 10, learner: glm}
  VO-S6-grid:
    input: video
    standardise: false
    learner: svr
    C: [0.01, 0.05, 0.1, 0.5, 1, 2]
    epsilon: [0.0001, 0.001, 0.01, 0.05, 0.1, 0.5]
    per_part: true

fusions:
  AO-S1+VO-S5: [AO-S1, VO-S5-Freeform]
  AO-S2+VO-S5+VO-S6: [AO-S2, VO-S5, VO-S6]
  AV-S4+VO-S5+VO-S6: [AV-S4, VO-S5, VO-S6]

final: [AO-S2+VO-S5+VO-S6, AV-S4+VO-S5+VO-S6, AO-S1, AO-S2, AO-S3]  # the best of these
