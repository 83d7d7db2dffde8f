package logging_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	stdlog "log"
	"log/slog"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/types"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/nodekit/nodekit/node/logging"
	"github.com/nodekit/nodekit/test/testbed/check"
)

type config = logsapi.LoggingConfiguration

func open(t *testing.T, c config) (log *logging.Log, stdout, stderr *bytes.Buffer) {
	stdout, stderr = new(bytes.Buffer), new(bytes.Buffer)
	log, err := logging.New(c, logging.Options{Stdout: stdout, Stderr: stderr})
	check.Must(t, err)
	return log, stdout, stderr
}

func inEachFormat(t *testing.T, test func(t *testing.T, format string)) {
	for _, format := range []string{"text", "json"} {
		t.Run(format, func(t *testing.T) { test(t, format) })
	}
}

func capture(t *testing.T, log *logging.Log) {
	klogState, before := klog.CaptureState(), slog.Default()
	t.Cleanup(func() {
		klogState.Restore()
		slog.SetDefault(before)
	})
	log.CaptureProcess()
}

func TestJSONHasTheKubeletsKeys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, _, out := open(t, config{Format: "json", Verbosity: 2})
		log.Logger().WithName("part").WithValues("source", "api").V(2).Info("Done",
			"pod", types.NamespacedName{Namespace: "ns", Name: "web"}, "took", time.Second, "level", 3, "absent", (*url.URL)(nil))
		log.Logger().Error(errors.New("broken"), "Failed")

		now := float64(time.Now().UnixMilli())
		decoder := json.NewDecoder(out)
		for _, want := range []map[string]any{
			{
				"ts": now, "msg": "Done", "v": 2.0, "logger": "part", "source": "api",
				"pod": map[string]any{"namespace": "ns", "name": "web"}, "took": "1s", "level": 3.0, "absent": "<nil>",
			},
			{"ts": now, "msg": "Failed", "err": "broken"},
		} {
			var got map[string]any
			check.Must(t, decoder.Decode(&got))
			check.Contains(t, "the caller", got["caller"].(string), "logging/log_test.go:")
			delete(got, "caller")
			check.Equal(t, "the entry", got, want)
		}
	})
}

func TestTextCannotForgeALine(t *testing.T) {
	const forged = "a\n >\nE0101 00:00:00.000000 1 x.go:1] \"Forged\"\r\x1b[2J\n\t\"}\n{\"msg\":\"Forged\"} b=<\n\xff"
	inEachFormat(t, func(t *testing.T, format string) {
		log, _, out := open(t, config{Format: format})
		capture(t, log)
		log.Logger().WithValues("first", forged).Error(errors.New(forged), forged, "list", []string{forged}, "last", forged)
		klog.Info(forged)
		stdlog.Print(forged)

		lines := strings.Split(strings.TrimSuffix(out.String(), "\n"), "\n")
		check.Equal(t, "lines", len(lines), 3)
		for _, line := range lines {
			if strings.ContainsFunc(line, unicode.IsControl) || format == "json" && !json.Valid([]byte(line)) {
				t.Errorf("bad line %q", line)
			}
		}
		if format == "text" {
			check.Contains(t, "the entry", lines[0], " last="+strconv.Quote(forged))
		}
	})
}

func TestVerbosityGovernsKlogToo(t *testing.T) {
	inEachFormat(t, func(t *testing.T, format string) {
		log, _, out := open(t, config{Format: format, Verbosity: 3})
		derived := log.Logger().WithValues("made", "before")
		capture(t, log)
		written := func() int {
			out.Reset()
			derived.V(3).Info("own")
			klog.V(3).Infof("global")
			klog.Background().V(3).Info("contextual")
			return strings.Count(out.String(), "log_test.go:")
		}
		check.Equal(t, "entries at the start", written(), 3)
		log.SetVerbosity(2)
		check.Equal(t, "entries at level 2", written(), 0)
		log.SetVerbosity(4)
		check.Equal(t, "entries at level 4", written(), 3)
	})
}

func TestVModuleRaisesTheLevelOfItsFiles(t *testing.T) {
	for pattern, want := range map[string]int{"log_t*": 2, "other": 0} {
		log, _, out := open(t, config{VModule: logsapi.VModuleConfiguration{{FilePattern: pattern, Verbosity: 4}}})
		capture(t, log)
		log.Logger().V(4).Info("own")
		klog.V(4).Info("global")
		log.Logger().V(5).Info("too fine")
		check.Equal(t, "entries for "+pattern, strings.Count(out.String(), "\n"), want)
	}
}

func TestSplitStreams(t *testing.T) {
	inEachFormat(t, func(t *testing.T, format string) {
		c := config{Format: format}
		c.Options.Text.SplitStream = format == "text"
		c.Options.JSON.SplitStream = format == "json"
		log, stdout, stderr := open(t, c)
		log.Logger().Info("Fine")
		log.Logger().Error(nil, "Broken")
		check.Contains(t, "standard output", stdout.String(), "Fine")
		check.Contains(t, "standard error", stderr.String(), "Broken")
		check.Equal(t, "lines", strings.Count(stdout.String()+stderr.String(), "\n"), 2)
	})
}

func TestBlockedLogIsUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, writer := io.Pipe()
		log, err := logging.New(config{}, logging.Options{Stderr: writer})
		check.Must(t, err)
		time.Sleep(time.Hour)
		go log.Logger().Info("Nobody reads this")
		time.Sleep(time.Minute)
		check.Must(t, log.Healthy())
		time.Sleep(2 * time.Minute)
		check.Equal(t, "it fails", log.Healthy() != nil, true)
		check.Must(t, reader.Close())
		synctest.Wait()
		check.Must(t, log.Healthy())
	})
}

func TestBadSettings(t *testing.T) {
	for _, c := range []config{
		{Format: "yaml"},
		{Format: "json", VModule: logsapi.VModuleConfiguration{{FilePattern: "a", Verbosity: 1}}},
		{VModule: logsapi.VModuleConfiguration{{FilePattern: "a=b", Verbosity: 1}}},
	} {
		if _, err := logging.New(c, logging.Options{}); err == nil {
			t.Errorf("%+v is accepted", c)
		}
	}
}
