# The default's systems, and a frozen Whisper encoder that is downloaded once (970 MB). See docs/guide/training.md.
extends: conf/default.yaml
degraded_copies: 1  # each costs another pass of the encoder

vectors:
  whisper: {encoder: openai/whisper-small, revision: 973afd24965f72e36ca33b3055d56a652f456b4d}
  combined: {join: [whisper, prosody, contours, statistics, spectrum, texture, steady_texture]}

systems:
  combined: &probe
    input: combined
    layers: [middle, upper]
    learner: gated_ridge
    clip: 4
    alpha: 0.1
    steadiness: 1
    clean_steadiness: 1
    private_rank: 0.67
  whisper: {<<: *probe, input: whisper, in_final: false}
  layers: # learns a weight for each layer and block
    input: combined
    learner: gated_ridge
    clip: 4
    relevance: true
    steadiness: 1
    clean_steadiness: 0.2
    private_rank: 0.67
