# The study that ICU_FAIRNESS_STUDY names, or else the demo in data/demo.
load_from:
  - python_module:
      module_name: icu_fairness.definitions
      location_name: icu_fairness
      working_directory: .
