package logs_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func (r *rig) read(ctx context.Context, opts v1.PodLogOptions) (string, error) {
	var out bytes.Buffer
	err := r.reader.ReadLog(ctx, r.id, &opts, &out)
	return out.String(), err
}

func TestReadLog(t *testing.T) {
	r := newRig(t, record(0, "stdout", "F", "one")+record(1, "stderr", "F", "two")+"damaged\n"+record(2, "stdout", "F", "")+
		record(3, "stdout", "P", "th")+record(4, "stdout", "F", "ree")+record(5, "stdout", "P", "unfinished"))
	for name, c := range map[string]struct {
		opts v1.PodLogOptions
		want string
	}{
		"all":                {v1.PodLogOptions{}, "one\ntwo\n\nthree\nunfinished"},
		"tail counts lines":  {v1.PodLogOptions{TailLines: new(int64(2))}, "three\nunfinished"},
		"tail of none":       {v1.PodLogOptions{TailLines: new(int64(0))}, ""},
		"tail of more":       {v1.PodLogOptions{TailLines: new(int64(math.MaxInt64))}, "one\ntwo\n\nthree\nunfinished"},
		"limit":              {v1.PodLogOptions{LimitBytes: new(int64(5))}, "one\nt"},
		"limit ends follow":  {v1.PodLogOptions{LimitBytes: new(int64(4)), Follow: true}, "one\n"},
		"since is inclusive": {v1.PodLogOptions{SinceTime: &metav1.Time{Time: epoch.Add(3 * time.Second)}}, "three\nunfinished"},
		"since for ever":     {v1.PodLogOptions{SinceSeconds: new(int64(math.MaxInt64))}, "one\ntwo\n\nthree\nunfinished"},
		"one stream":         {v1.PodLogOptions{Stream: new(v1.LogStreamStderr)}, "two\n"},
		"a timestamp a line": {
			v1.PodLogOptions{Timestamps: true, TailLines: new(int64(2))},
			"2026-01-02T15:04:08.000000000Z three\n2026-01-02T15:04:10.000000000Z unfinished",
		},
	} {
		if got, err := r.read(t.Context(), c.opts); got != c.want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, c.want)
		}
	}
}

func TestSinceSeconds(t *testing.T) {
	now := int(time.Since(epoch).Seconds())
	r := newRig(t, record(now-7200, "stdout", "F", "old")+record(now, "stdout", "F", "new"))
	if got, err := r.read(t.Context(), v1.PodLogOptions{SinceSeconds: new(int64(3600))}); got != "new\n" {
		t.Errorf("got %q, %v; want only the new line", got, err)
	}
}

func TestUnreadableLogs(t *testing.T) {
	r := newRig(t, `{"log":"hello\n","stream":"stdout"}`+"\n")
	if _, err := r.read(t.Context(), v1.PodLogOptions{}); err == nil || !strings.Contains(err.Error(), "not in the CRI log format") {
		t.Errorf("another format: got %v", err)
	}
	check.Must(t, os.Remove(r.path))
	if _, err := r.read(t.Context(), v1.PodLogOptions{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("no file: got %v", err)
	}
	r.id = nodekit.ContainerID{Runtime: "critest", ID: "gone"}
	if _, err := r.read(t.Context(), v1.PodLogOptions{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("no container: got %v", err)
	}
}

func TestReadInTheMiddleOfARotation(t *testing.T) {
	r := newRig(t, line("hello"))
	check.Must(t, os.Rename(r.path, r.path+".20260102-150405"))
	if got, err := r.read(t.Context(), v1.PodLogOptions{}); got != "hello\n" {
		t.Errorf("got %q, %v", got, err)
	}
}

// follower reads what ReadLog writes. File notifications keep these tests out of a synctest bubble.
type follower struct {
	*testing.T
	output *io.PipeReader
	cancel context.CancelFunc
}

func (r *rig) follow(t *testing.T, opts v1.PodLogOptions) follower {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	output, w := io.Pipe()
	t.Cleanup(func() { output.Close() })
	opts.Follow = true
	go func() { w.CloseWithError(r.reader.ReadLog(ctx, r.id, &opts, w)) }()
	if n, err := output.Read(make([]byte, 1)); n != 0 || err != nil {
		t.Fatalf("the first write gave %d bytes, %v; want an empty one", n, err)
	}
	return follower{t, output, cancel}
}

func (f follower) expect(want string) {
	f.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(f.output, got); string(got) != want {
		f.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func TestFollowThroughRotationAndTruncationUntilExit(t *testing.T) {
	t.Parallel()
	r := newRig(t, line("one"))
	f := r.follow(t, v1.PodLogOptions{})
	f.expect("one\n")

	old := r.path + ".20260102-150405"
	check.Must(t, errors.Join(os.Rename(r.path, old), appendTo(r.path, ""), appendTo(old, line("late for the old file"))))
	f.expect("late for the old file\n")
	check.Must(t, appendTo(r.path, line("first in the new file")))
	f.expect("first in the new file\n")

	check.Must(t, os.WriteFile(r.path, []byte(line("cut")), 0o640))
	f.expect("cut\n")

	check.Must(t, errors.Join(appendTo(r.path, line("last words")), r.Exit(r.id.ID, critest.Exit{})))
	if rest, err := io.ReadAll(f.output); string(rest) != "last words\n" || err != nil {
		t.Errorf("got %q, %v; want the last words and an end", rest, err)
	}
}

func TestFollowOutlastsTheRuntimeUntilCancelled(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	f := r.follow(t, v1.PodLogOptions{})
	r.Down()
	check.Must(t, appendTo(r.path, line("still here")))
	f.expect("still here\n")
	f.cancel()
	if _, err := io.ReadAll(f.output); err == nil || !strings.Contains(err.Error(), "context canceled") {
		t.Errorf("got %v, want the context's error", err)
	}
}

func TestFollowFromWithinARecord(t *testing.T) {
	t.Parallel()
	r := newRig(t, line("one")+strings.TrimSuffix(line("tw"), "\n"))
	f := r.follow(t, v1.PodLogOptions{TailLines: new(int64(0))})
	check.Must(t, errors.Join(appendTo(r.path, "o\n"), r.Exit(r.id.ID, critest.Exit{})))
	if rest, err := io.ReadAll(f.output); len(rest) > 0 || err != nil {
		t.Errorf("got %q, %v; want nothing", rest, err)
	}
}

func BenchmarkReadLog(b *testing.B) {
	r := startRig(b.TempDir())
	defer r.Close()
	content := strings.Repeat(line(strings.Repeat("x", 80)), 100_000)
	check.Must(b, appendTo(r.path, content))
	reader := r.reader
	b.SetBytes(int64(len(content)))
	for b.Loop() {
		check.Must(b, reader.ReadLog(b.Context(), r.id, &v1.PodLogOptions{}, io.Discard))
	}
}
