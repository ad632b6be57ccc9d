# The default: small systems of different kinds, stacked on their out-of-fold predictions. It needs no download.
# docs/guide/training.md explains the keys, and docs/reference/methods.md why these systems are used.
size_to_data: true  # sizes are upper limits
inner_folds: 5
degraded_copies: 2
keep_systems: used  # the model folder gets only the systems that `final` uses

front_ends:
  mfcc: {mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 2, cut_silence: true}

extractors:
  ivector: {num_gauss: 64, ivector_dim: 80}

vectors:
  prosody: {kind: prosody, whole_pauses: true}
  contours: {kind: contours}
  statistics: {kind: statistics}
  spectrum: {kind: spectrum}
  texture: {kind: texture}
  steady_texture: {kind: steady_texture}
  profile: {join: [prosody, contours, statistics, spectrum, texture, steady_texture]}

# None has a kernel. An RBF kernel did no better, and would keep the training recordings' vectors in the model.
systems:
  # Every block has the same weight, which suits a signal that is spread over many values.
  profile:
    {input: profile, learner: gated_ridge, clip: 4, alpha: 0.2, steadiness: 1, clean_steadiness: 1, private_rank: 0.33}
  # The data decide each block's and measure's weight, which finds a few strong markers.
  markers: &markers
    input: profile
    learner: gated_ridge
    clip: 4
    relevance: true
    steadiness: 1
    clean_steadiness: 0.2
    private_rank: 0.67
  # These two are reported for comparison. The i-vectors' UBM also flags out-of-distribution audio.
  prosody: {<<: *markers, input: prosody, in_final: false}
  ivector: {input: ivector, windows: true, learner: ridge, alpha: [100, 10, 1], in_final: false}

final:
  stack: all
