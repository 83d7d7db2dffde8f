package logging_test

import (
	"context"
	"log"

	"github.com/go-logr/logr"
	logsapi "k8s.io/component-base/logs/api/v1"

	"github.com/nodekit/nodekit/node/logging"
)

func Example() {
	agentLog, err := logging.New(logsapi.LoggingConfiguration{Format: "json", Verbosity: 2}, logging.Options{})
	if err != nil {
		log.Fatal(err)
	}
	agentLog.CaptureProcess()
	ctx := logr.NewContext(context.Background(), agentLog.Logger())

	// Every part takes its logger from the context.
	logr.FromContextOrDiscard(ctx).V(2).Info("Starting", "node", "node-1")
}
