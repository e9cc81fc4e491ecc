"""Runs and searches on Ray, recorded in MLflow. Nothing else imports either."""
