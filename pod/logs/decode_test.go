package logs

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func decode(content []byte, pieceSize int) string {
	var out strings.Builder
	d := newDecoder(&out, filter{})
	for piece := range slices.Chunk(content, pieceSize) {
		_, _ = d.Write(piece)
	}
	return out.String()
}

func tailOffset(content []byte, lines int) (int64, error) {
	search := tailSearch{lines: int64(lines), atLineEnd: true}
	offset, _, err := search.inPlain(bytes.NewReader(content), int64(len(content)))
	return offset, err
}

// Lines are long enough to span blocks, and to put headers across their edges.
func TestTailGivesWholeLines(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 100 {
		var file []byte
		var lines []string
		for range random.IntN(40) {
			var line string
			for parts := random.IntN(3); parts >= 0; parts-- {
				text, tag := strings.Repeat(string(rune('a'+len(lines)%26)), random.IntN(1<<random.IntN(17))), "P"
				if parts == 0 {
					tag = "F"
				}
				file, line = append(file, "2026-01-02T15:04:05.1Z stdout "+tag+" "+text+"\n"...), line+text
			}
			lines = append(lines, line+"\n")
		}
		count := random.IntN(len(lines) + 2)
		start, err := tailOffset(file, count)
		if err != nil {
			t.Fatal(err)
		}
		got, want := decode(file[start:], 1+random.IntN(blockSize)), strings.Join(lines[max(len(lines)-count, 0):], "")
		if got != want {
			t.Fatalf("round %d: the last %d of %d lines have %d bytes, want %d", round, count, len(lines), len(got), len(want))
		}
	}
}

func TestTailWithAHeaderAtEachPlaceAroundABlockEdge(t *testing.T) {
	const header = "2026-01-02T15:04:05.1Z stdout F "
	for size := blockSize - 2*len(header); size < blockSize+2; size++ {
		file := []byte(header + "first\n" + header + strings.Repeat("x", size) + "\n")
		if start, err := tailOffset(file, 1); int(start) != len(header+"first\n") {
			t.Fatalf("a last line of %d bytes starts at %d, %v", size, start, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte("2026-01-02T15:04:05Z stdout P a\n\n2026-01-02T15:04:05+01:00 stderr F:x b\r\njunk"), uint8(3))
	f.Add([]byte(strings.Repeat("x", 300)+"\n2026-01-02T15:04:05Z stdout F "), uint8(0))
	f.Fuzz(func(t *testing.T, content []byte, n uint8) {
		whole := decode(content, len(content)+1)
		if pieces := decode(content, int(n)+1); pieces != whole {
			t.Errorf("in pieces it gives %q, and whole %q", pieces, whole)
		}
		start, err := tailOffset(content, int(n))
		if tail := decode(content[start:], blockSize); err != nil || !strings.HasSuffix(whole, tail) {
			t.Errorf("the tail is %q, %v, which does not end %q", tail, err, whole)
		}
	})
}
