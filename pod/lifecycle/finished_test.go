package lifecycle

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFinishedJobsOutliveTheAgentUpToALimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "finished.jsonl")
	sample, err := os.ReadFile("testdata/finished-v1.jsonl") // Its last line is cut short.
	check.Must(t, err)
	check.Must(t, os.WriteFile(path, sample, 0o600))
	reopen := func() *finishedJobs {
		jobs := &finishedJobs{path: path}
		check.Must(t, jobs.load())
		return jobs
	}
	last := checkpoint{Exits: map[string]exitRecord{"main": {ExitCode: 3, Message: "private"}}}

	check.Must(t, reopen().add("next", last))
	jobs := reopen()
	check.Equal(t, "the sample's reason", jobs.get("job").Exits["main"].Reason, "Completed")
	check.Equal(t, "the next job's exit", jobs.get("next").Exits["main"], exitRecord{ExitCode: 3})

	for i := range 2 * keptJobs {
		check.Must(t, jobs.add(types.UID(fmt.Sprint(i)), last))
	}
	jobs = reopen()
	check.Equal(t, "whether the oldest is forgotten", jobs.get("job") == nil, true)
	check.Equal(t, "whether enough are kept", jobs.get(types.UID(fmt.Sprint(keptJobs))) != nil, true)
}
