package logs

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nodekit/nodekit/test/testbed/check"
)

var firstRecord = time.Date(2026, 1, 2, 15, 4, 5, 0, time.UTC)

// history plays a runtime and a rotator, and knows what the container has written.
type history struct {
	*testing.T
	random  *rand.Rand
	path    string
	rotated []string // plain names, oldest first
	// now is the time of the last record. Each is a second later.
	now    time.Time
	output strings.Builder
	// stamped is the output with each line's time.
	stamped strings.Builder
	inLine  bool
	// lineStarts has the length of the output before each line, by the line's time.
	lineStarts map[time.Time]int
}

func newHistory(t *testing.T, seed uint64) *history {
	h := &history{
		T: t, random: rand.New(rand.NewPCG(seed, 0)), path: filepath.Join(t.TempDir(), "0.log"),
		now: firstRecord, lineStarts: map[time.Time]int{},
	}
	h.append("")
	return h
}

func (h *history) append(content string) {
	file, err := os.OpenFile(h.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
	check.Must(h, err)
	defer file.Close()
	_, err = file.WriteString(content)
	check.Must(h, err)
}

func (h *history) write(text string, partial bool) {
	h.now = h.now.Add(time.Second)
	if !h.inLine {
		h.lineStarts[h.now] = h.output.Len()
		h.stamped.WriteString(h.now.Format(stampLayout))
	}
	h.inLine = partial
	tag, end := "F", "\n"
	if partial {
		tag, end = "P", ""
	}
	h.append(fmt.Sprintf("%s stdout %s %s\n", h.now.Format(time.RFC3339Nano), tag, text))
	h.output.WriteString(text + end)
	h.stamped.WriteString(text + end)
}

// setAside is the first half of a rotation.
func (h *history) setAside() string {
	h.now = h.now.Add(time.Second)
	aside := h.path + "." + h.now.Format(rotatedLayout)
	check.Must(h, os.Chtimes(h.path, firstRecord, firstRecord)) // Readers need not wait for it to settle.
	check.Must(h, os.Rename(h.path, aside))
	return aside
}

func (h *history) rotate() {
	h.rotated = append(h.rotated, h.setAside())
	h.append("")
}

// compress takes a file to the stage at which a compression is cut short, or to its end.
func (h *history) compress(path string, stage int) {
	content, err := os.ReadFile(path)
	if err != nil {
		return
	}
	var zipped bytes.Buffer
	zipper, _ := gzip.NewWriterLevel(&zipped, gzip.HuffmanOnly)
	_, err = zipper.Write(content)
	check.Must(h, err)
	check.Must(h, zipper.Close())
	check.Must(h, os.WriteFile(path+tempSuffix, zipped.Bytes(), 0o640))
	if stage >= renamed {
		check.Must(h, os.Rename(path+tempSuffix, path+gzipSuffix))
	}
	if stage >= finished {
		check.Must(h, os.Remove(path))
	}
}

// The stages of a compression.
const (
	written = iota
	renamed
	finished
)

// step writes a record, rotates or compresses.
func (h *history) step() {
	switch choice := h.random.IntN(10); {
	case choice < 6:
		h.write(fmt.Sprint(h.output.Len(), strings.Repeat("x", h.random.IntN(1<<h.random.IntN(17)))), h.random.IntN(3) == 0)
	case choice < 8:
		h.rotate()
	case len(h.rotated) > 0:
		h.compress(h.rotated[h.random.IntN(len(h.rotated))], min(h.random.IntN(6), finished))
	}
}

func (h *history) steps(most int) {
	for range h.random.IntN(most + 1) {
		h.step()
	}
}

// remove takes the oldest n of the rotated files away.
func (h *history) remove(n int) {
	for _, path := range h.rotated[:n] {
		os.Remove(path)
		os.Remove(path + gzipSuffix)
	}
}

func (h *history) open(w io.Writer, f filter) *cursor {
	c, err := openCursor(h.path, newDecoder(w, f))
	check.Must(h, err)
	h.Cleanup(c.close)
	return c
}

// read takes a negative tail for none.
func (h *history) read(f filter, tail int) string {
	var out strings.Builder
	c := h.open(&out, f)
	defer c.close()
	if tail >= 0 {
		check.Must(h, c.seekTail(h.Context(), int64(tail)))
	}
	check.Must(h, c.copyKnown(h.Context()))
	return out.String()
}

func (h *history) expect(what, got, want string) {
	h.Helper()
	if got != want {
		h.Fatalf("%s: got %d bytes, want %d:\n%.200q\n%.200q", what, len(got), len(want), got, want)
	}
}

// expectTails checks every tail against the whole output.
func (h *history) expectTails(f filter, whole string) {
	h.Helper()
	lines := slices.Collect(strings.Lines(whole))
	for n := range len(lines) + 2 {
		h.expect(fmt.Sprint("a tail of ", n), h.read(f, n), strings.Join(lines[max(len(lines)-n, 0):], ""))
	}
}

func forSeeds(t *testing.T, n uint64, test func(h *history)) {
	for seed := range n {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(newHistory(t, seed)) })
	}
}

func TestFilesMakeNoDifference(t *testing.T) {
	forSeeds(t, 60, func(h *history) {
		h.steps(40)
		if h.random.IntN(4) == 0 {
			h.setAside()
		}
		whole := h.output.String()
		h.expect("all", h.read(filter{}, -1), whole)
		h.expectTails(filter{timestamps: true}, h.stamped.String())
		for since, start := range h.lineStarts {
			h.expect(fmt.Sprint("since ", since), h.read(filter{since: since}, -1), whole[start:])
		}
		message, err := Tail(h.path, 1000, 100)
		check.Must(h, err)
		h.expect("a termination message", string(message), whole[max(len(whole)-100, 0):])
	})
}

// meddler acts whenever output arrives, which is in the middle of a read.
type meddler struct {
	strings.Builder
	meddle func()
}

func (m *meddler) Write(p []byte) (int, error) {
	m.meddle()
	return m.Builder.Write(p)
}

func TestChangesDuringAReadLoseNothing(t *testing.T) {
	forSeeds(t, 60, func(h *history) {
		h.steps(40)
		want := h.output.String()
		out := &meddler{meddle: func() {
			h.steps(6)
			h.remove(h.random.IntN(len(h.rotated) + 1))
		}}
		check.Must(h, h.open(out, filter{}).copyKnown(h.Context()))
		h.expect("the log as it was", out.String(), want)
	})
}

func TestFollowerGetsEachLineOnce(t *testing.T) {
	forSeeds(t, 100, func(h *history) {
		h.steps(10)
		meddlings := 10
		out := &meddler{meddle: func() {
			if meddlings--; meddlings >= 0 {
				h.steps(6)
			}
		}}
		c := h.open(out, filter{})
		for range 10 {
			known := len(h.rotated)
			check.Must(h, c.catchUp(h.Context()))
			if h.random.IntN(4) == 0 { // a rotation that fails
				aside := h.setAside()
				meddlings = 0
				check.Must(h, c.catchUp(h.Context()))
				check.Must(h, os.Rename(aside, h.path))
			}
			h.steps(10)
			// It has opened all that were there, so those may go.
			h.remove(h.random.IntN(known + 1))
		}
		meddlings = 0
		check.Must(h, c.catchUp(h.Context()))
		h.expect("the output", out.String(), h.output.String())
	})
}

func TestFollowerWhoseFileWasRemovedGoesOnWithTheArchives(t *testing.T) {
	h := newHistory(t, 0)
	var out strings.Builder
	c := h.open(&out, filter{})
	for _, text := range []string{"one", "two", "three"} {
		h.write(text, false)
		h.rotate()
	}
	h.remove(1)
	h.compress(h.rotated[1], finished)
	check.Must(t, c.catchUp(t.Context()))
	h.expect("the output", out.String(), "one\ntwo\nthree\n")
}

// containerd drains its buffer into the old file while it already writes the new.
func TestFileThatWasJustWrittenIsGivenTimeToSettle(t *testing.T) {
	h := newHistory(t, 0)
	h.rotate()
	h.write("new", false)
	now := time.Now()
	check.Must(t, os.Chtimes(h.rotated[0], now, now.Add(settleTime/2)))
	h.read(filter{}, -1)
	if took := time.Since(now); took < settleTime {
		t.Errorf("the read was over after %v", took)
	}
}

// Here the rotator runs beside the readers, so it also acts while they open the files.
func TestReadsBesideARotatorHaveNoGaps(t *testing.T) {
	h := newHistory(t, 0)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range 300 {
			h.rotate()
			h.write(fmt.Sprint(i), false)
			h.compress(h.rotated[max(i-1, 0)], finished)
			h.remove(max(i-3, 0))
			time.Sleep(100 * time.Microsecond)
		}
	}()
	defer func() { <-done }()
	for {
		select {
		case <-done:
			return
		default:
		}
		out, err := Tail(h.path, 100, 1000)
		check.Must(t, err)
		numbers := strings.Fields(string(out))
		for i := range numbers {
			var first int
			if _, err := fmt.Sscan(numbers[0], &first); err != nil || numbers[i] != fmt.Sprint(first+i) {
				t.Fatalf("a read gave %q", numbers)
			}
		}
	}
}

func TestDamagedFileCostsOnlyItsOwnLines(t *testing.T) {
	forSeeds(t, 60, func(h *history) {
		h.steps(10)
		h.write("the last before", false)
		before := h.output.String()
		h.rotate()
		for range 3 {
			h.write(strings.Repeat("y", h.random.IntN(1<<h.random.IntN(17))), h.random.IntN(2) == 0)
		}
		h.write("its last", false)
		h.rotate()
		victim := h.rotated[len(h.rotated)-1]
		isArchive := h.random.IntN(4) > 0
		if isArchive {
			h.compress(victim, finished)
			victim += gzipSuffix
		}
		content, err := os.ReadFile(victim)
		check.Must(h, err)
		switch at := h.random.IntN(len(content)); {
		case !isArchive:
			content = bytes.TrimRight(content[:at], "\n")
		case h.random.IntN(3) == 0:
			content[at] ^= 0x55
		case h.random.IntN(3) == 0:
			content = content[:at%12]
		default:
			content = content[:at]
		}
		check.Must(h, os.WriteFile(victim, content, 0o640))
		check.Must(h, os.Chtimes(victim, firstRecord, firstRecord))

		start := h.output.Len()
		h.rotated = nil
		h.write("the first after", false)
		h.steps(10)
		got := h.read(filter{}, -1)
		if !strings.HasPrefix(got, before) || !strings.HasSuffix(got, "\n"+h.output.String()[start:]) {
			h.Fatalf("other files' lines are lost or spoilt: %.300q", got)
		}
		h.expectTails(filter{}, got)
	})
}

func TestLineWhoseRestIsLostDoesNotRunIntoTheNext(t *testing.T) {
	h := newHistory(t, 0)
	h.write("cut", true)
	h.rotate()
	h.write(" short", false)
	h.rotate()
	h.write("next", false)
	h.compress(h.rotated[1], finished)
	check.Must(t, os.Truncate(h.rotated[1]+gzipSuffix, 0))
	h.expectTails(filter{}, "cut\nnext\n")
}

func TestOldArchivesAreNotRead(t *testing.T) {
	h := newHistory(t, 0)
	for i := range 5 {
		for range 3 {
			h.write(fmt.Sprint(i), false)
		}
		h.rotate()
		h.compress(h.rotated[i], finished)
	}
	// The search would fail if it came to these.
	c := h.open(io.Discard, filter{})
	for _, file := range c.files[:3] {
		file.compressed = false
		file.Close()
	}
	check.Must(t, c.seekTail(t.Context(), 4))
	check.Equal(t, "files left for a tail", len(c.files), 3)
	check.Equal(t, "files left for a start time", len(h.open(io.Discard, filter{since: h.now.Add(-time.Second)}).files), 2)
}

func TestMemoryDoesNotGrowWithAnArchive(t *testing.T) {
	h := newHistory(t, 0)
	const size = 16 << 20
	h.write(strings.Repeat("x", size/2), false)
	h.append(strings.Repeat("2026-01-02T15:04:07Z stdout F x\n", size/2/32))
	h.rotate()
	h.compress(h.rotated[0], finished)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	c := h.open(io.Discard, filter{})
	check.Must(t, c.seekTail(t.Context(), size/2/32))
	check.Must(t, c.copyKnown(t.Context()))
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > size/16 {
		t.Errorf("reading %d bytes allocated %d", size, allocated)
	}
}
