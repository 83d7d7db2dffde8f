package config

import (
	"math"
	"strconv"
	"strings"

	fieldpath "k8s.io/apimachinery/pkg/util/validation/field"
	logsapi "k8s.io/component-base/logs/api/v1"
	tracingapi "k8s.io/component-base/tracing/api/v1"
)

// parseVModuleItem parses an item of --vmodule, such as worker=4. One of another form
// gets no pattern, for validation to refuse along with the other mistakes.
func parseVModuleItem(text string) logsapi.VModuleItem {
	pattern, number, _ := strings.Cut(text, "=")
	level, err := strconv.ParseUint(number, 10, 32)
	if err != nil {
		return logsapi.VModuleItem{}
	}
	return logsapi.VModuleItem{FilePattern: pattern, Verbosity: logsapi.VerbosityLevel(level)}
}

func validateLogging(logging logsapi.LoggingConfiguration, r *report) {
	oneOf(r, "logging.format", logging.Format, logsapi.DefaultLogFormat, logsapi.JSONLogFormat)
	within(r, "logging.verbosity", logging.Verbosity, 0, math.MaxInt32)
	if len(logging.VModule) > 0 && logging.Format == logsapi.JSONLogFormat {
		r.errorf("logging.vmodule", "needs %s to be text", r.describe("logging.format"))
	}
	for i, item := range logging.VModule {
		path := indexed("logging.vmodule", i)
		if item.FilePattern == "" || strings.ContainsAny(item.FilePattern, "=,") {
			r.errorf(path, "needs a file pattern without '=' or ',', and a verbosity")
		}
		within(r, path+".verbosity", item.Verbosity, 0, math.MaxInt32)
	}
}

func validateTracing(tracing *tracingapi.TracingConfiguration, r *report) {
	for _, err := range tracingapi.ValidateTracingConfiguration(tracing, nil, fieldpath.NewPath("tracing")) {
		r.errorf(err.Field, "%s", err.ErrorBody())
	}
}
