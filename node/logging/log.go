package logging

import (
	"cmp"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/go-logr/logr"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"

	"github.com/nodekit/nodekit/internal/background"
)

// maxWriteTime is the kubelet's limit for a log that is blocked.
const maxWriteTime = 2 * time.Minute

// Options configure a [Log]. The zero value works.
type Options struct {
	// Stderr gets every entry or, with splitStream, the errors. The default is the process's.
	Stderr io.Writer
	// Stdout gets the other entries with splitStream. The default is the process's.
	Stdout io.Writer
}

// A Log is a logger and its controls. It is safe for concurrent use.
type Log struct {
	logger         logr.Logger
	stdout, stderr stream
	vmodule        string

	mu        sync.Mutex
	verbosity int
	// followers are told of each change of verbosity.
	followers []func(level int)
}

// New returns a log. It changes nothing in the process, and needs no closing.
func New(config logsapi.LoggingConfiguration, opts Options) (*Log, error) {
	l := &Log{verbosity: int(config.Verbosity), vmodule: logsapi.VModuleConfigurationPflag(&config.VModule).String()}
	l.stdout.writer = cmp.Or[io.Writer](opts.Stdout, os.Stdout)
	l.stderr.writer = cmp.Or[io.Writer](opts.Stderr, os.Stderr)

	var setLevel func(int)
	switch config.Format {
	case "", logsapi.DefaultLogFormat:
		var err error
		if l.logger, setLevel, err = newTextLogger(l.streams(config.Options.Text.SplitStream), l.vmodule); err != nil {
			return nil, fmt.Errorf("logging: vmodule: %w", err)
		}
	case logsapi.JSONLogFormat:
		if l.vmodule != "" {
			return nil, fmt.Errorf("logging: vmodule is only supported for the %s format", logsapi.DefaultLogFormat)
		}
		l.logger, setLevel = newJSONLogger(l.streams(config.Options.JSON.SplitStream))
	default:
		return nil, fmt.Errorf("logging: unsupported log format %q", config.Format)
	}
	l.follow(setLevel)
	return l, nil
}

// Logger returns the logger, for [logr.NewContext].
func (l *Log) Logger() logr.Logger { return l.logger }

// CaptureProcess sends here what the process logs through klog, log and log/slog. That
// includes client-go's messages, which then follow this log's verbosity. It is for a
// main function, before other goroutines log.
func (l *Log) CaptureProcess() {
	slog.SetDefault(slog.New(logr.ToSlogHandler(l.logger)))
	klog.SetLoggerWithOptions(l.logger, klog.ContextualLogger(true))

	// klog.V asks klog's own settings before it asks the logger. Only its flags reach those.
	var settings flag.FlagSet
	klog.InitFlags(&settings)
	_ = settings.Set("vmodule", l.vmodule) // New has parsed it.
	l.follow(func(level int) { _ = settings.Set("v", strconv.Itoa(level)) })
}

// SetVerbosity has messages up to the level written from now on.
func (l *Log) SetVerbosity(level int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.verbosity = level
	for _, setLevel := range l.followers {
		setLevel(level)
	}
}

// follow calls setLevel with the verbosity, now and after each change.
func (l *Log) follow(setLevel func(int)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.followers = append(l.followers, setLevel)
	setLevel(l.verbosity)
}

// Healthy returns an error once a write has taken over two minutes, as to a pipe that
// nobody reads. Whatever logs is then held up. It does not block.
func (l *Log) Healthy() error {
	if blocked := max(l.stdout.writing.HeldFor(), l.stderr.writing.HeldFor()); blocked > maxWriteTime {
		return fmt.Errorf("logging blocked for %s", blocked.Round(time.Second))
	}
	return nil
}

// streams say where each kind of entry goes. They may be the same.
type streams struct{ info, errors io.Writer }

func (l *Log) streams(split bool) streams {
	if split {
		return streams{info: &l.stdout, errors: &l.stderr}
	}
	return streams{info: &l.stderr, errors: &l.stderr}
}

// A stream takes one entry at a time.
type stream struct {
	writing background.Mutex
	writer  io.Writer
}

func (s *stream) Write(entry []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.writer.Write(entry)
}
