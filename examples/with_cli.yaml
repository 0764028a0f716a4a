seed_everything: 0
trainer:
  max_epochs: 10
  callbacks:
    - class_path: lightning_gendim.GeneralizationMonitor
      init_args:
        layers: ["net.1", "net.5"]  # quote names, or YAML reads 1.10 as a number
        train_data: trainer
        delta: 1e-2
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: gendim/certified_error
