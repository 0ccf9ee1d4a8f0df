"""Reads the OTLP request in a file, which is `json` or `protobuf`, and prints it as JSON."""

import sys
from pathlib import Path

from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2

body = Path(sys.argv[1]).read_bytes()
request = metrics_service_pb2.ExportMetricsServiceRequest()
if sys.argv[2] == "json":
    json_format.Parse(body, request)
else:
    request.ParseFromString(body)
    size = request.ByteSize()
    request.DiscardUnknownFields()
    assert request.ByteSize() == size, "the request has unknown fields"
print(json_format.MessageToJson(request))
