# MLflow, beside the CSV file. It needs `pip install mlflow`.
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///mlflow.db'}
  experiment_name: widekernel
  run_name: null
  run_id: null  # of an existing run, to continue it
  tags: null
