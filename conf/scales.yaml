# Rating scales, for --scale. Add your own here, or under `scales:` in a configuration.
#   range:        the minimum and maximum score
#   classes:      each class's lowest score, in ascending order
#   present_from: the lowest score at which the condition counts as present (default: the second class's)
#   step:         the interval between possible scores (default 1). A prediction is classified after rounding to it.
bdi2:  # Beck Depression Inventory-II
  range: [0, 63]
  classes: {minimal: 0, mild: 14, moderate: 20, severe: 29}
ymrs:  # Young Mania Rating Scale, with the classes of AVEC 2018
  range: [0, 60]
  classes: {remission: 0, hypomania: 8, mania: 20}
phq8:  # Patient Health Questionnaire, eight items
  range: [0, 24]
  classes: {minimal: 0, mild: 5, moderate: 10, moderately severe: 15, severe: 20}
  present_from: 10
sds:  # Zung Self-Rating Depression Scale, raw total
  range: [20, 80]
  classes: {normal: 20, mild: 40, moderate: 48, severe: 56}
sds_index:  # the same times 1.25
  range: [25, 100]
  classes: {normal: 25, mild: 50, moderate: 60, severe: 70}
phq9:  # Patient Health Questionnaire-9. Kroenke, Spitzer and Williams, J Gen Intern Med 2001
  range: [0, 27]
  classes: {minimal: 0, mild: 5, moderate: 10, moderately severe: 15, severe: 20}
  present_from: 10
gad7:  # Generalized Anxiety Disorder-7. Spitzer, Kroenke, Williams and Löwe, Arch Intern Med 2006
  range: [0, 21]
  classes: {minimal: 0, mild: 5, moderate: 10, severe: 15}
  present_from: 10
madrs:  # Montgomery-Åsberg Depression Rating Scale. Classes: Snaith, Harrop, Newby and Teale, Br J Psychiatry 1986
  range: [0, 60]
  classes: {normal: 0, mild: 7, moderate: 20, severe: 35}
hamd17:  # Hamilton Depression Rating Scale, 17 items. Classes: Zimmerman et al., J Affect Disord 2013
  range: [0, 52]
  classes: {none: 0, mild: 8, moderate: 17, severe: 24}
qids:  # Quick Inventory of Depressive Symptomatology, 16 items. Rush et al., Biol Psychiatry 2003
  range: [0, 27]
  classes: {none: 0, mild: 6, moderate: 11, severe: 16, very severe: 21}
