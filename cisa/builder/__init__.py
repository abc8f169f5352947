"""The model builder: models from stored connections, labelled by resolved incidents."""
