package stats

import (
	"bufio"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// A point is the value of a series. The zero value is unknown, and makes no series.
type point struct {
	value float64
	time  time.Time // zero for no timestamp
	known bool
}

func (f figure) at(t time.Time) point { return point{float64(f.n), t, f.known} }

func (f figure) untimed() point { return f.at(time.Time{}) }

// secondsAt is for a figure in nanoseconds.
func (f figure) secondsAt(t time.Time) point { return point{float64(f.n) / 1e9, t, f.known} }

func oneIf(condition bool) point {
	if condition {
		return known(1).untimed()
	}
	return known(0).untimed()
}

// unixTime is unknown for the zero time.
func unixTime(t time.Time) figure { return figure{uint64(t.Unix()), !t.IsZero()} }

// labels are the first labels of a series. Many series share them, so they are encoded once.
type labels struct {
	values []string
	text   string // such as a="1",b="2"
}

func newLabels(names []string, values ...string) labels {
	text := make([]byte, 0, 512)
	for i, value := range values {
		values[i] = validUTF8(value)
		text = appendLabel(text, i == 0, names[i], values[i])
	}
	return labels{values, string(text)}
}

// validUTF8 mends a value that scrapers would refuse, such as the name that a pod gave its interface.
func validUTF8(value string) string { return strings.ToValidUTF8(value, "\uFFFD") }

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func appendLabel(line []byte, first bool, name, value string) []byte {
	if !first {
		line = append(line, ',')
	}
	line = append(line, name...)
	line = append(line, `="`...)
	line = append(line, labelEscaper.Replace(value)...)
	return append(line, '"')
}

// A page takes the series of one scrape, family by family. It either sends them to
// a registry or writes them in the text format.
type page struct {
	metrics chan<- prometheus.Metric
	text    *bufio.Writer // It keeps its first error.

	family *family
	// headed means that the family's HELP and TYPE are written. One with no series has none.
	headed bool
	line   []byte
}

func (p *page) begin(f *family) { p.family, p.headed = f, false }

// add adds a series if its value is known. The family's labels are those of who, and then more.
func (p *page) add(who labels, pt point, more ...string) {
	if !pt.known {
		return
	}
	if p.text != nil {
		p.write("", who, p.family.labels[len(who.values):], more, pt)
		return
	}
	valueType := prometheus.GaugeValue
	if p.family.kind == counterKind {
		valueType = prometheus.CounterValue
	}
	values := slices.Clone(who.values)
	for _, value := range more {
		values = append(values, validUTF8(value))
	}
	metric := prometheus.MustNewConstMetric(p.family.desc, valueType, pt.value, values...)
	if !pt.time.IsZero() {
		metric = prometheus.NewMetricWithTimestamp(pt.time, metric)
	}
	p.metrics <- metric
}

type histogram struct {
	count uint64
	sum   time.Duration
	// buckets maps a number of seconds to how many observations were no greater.
	buckets map[float64]uint64
}

func (p *page) addHistogram(who labels, h *histogram) {
	if p.text == nil {
		p.metrics <- prometheus.MustNewConstHistogram(p.family.desc, h.count, h.sum.Seconds(), h.buckets, who.values...)
		return
	}
	bucket := func(bound float64, count uint64) {
		p.write("_bucket", who, []string{"le"}, []string{strconv.FormatFloat(bound, 'g', -1, 64)}, known(count).untimed())
	}
	for _, bound := range slices.Sorted(maps.Keys(h.buckets)) {
		if !math.IsInf(bound, 1) {
			bucket(bound, h.buckets[bound])
		}
	}
	bucket(math.Inf(1), h.count)
	p.write("_sum", who, nil, nil, point{value: h.sum.Seconds()})
	p.write("_count", who, nil, nil, known(h.count).untimed())
}

// write writes one line. Its labels are those of who, and then the names with their values.
func (p *page) write(suffix string, who labels, names, values []string, pt point) {
	f := p.family
	if !p.headed {
		p.headed = true
		fmt.Fprintf(p.text, "# HELP %s %s\n# TYPE %s %s\n", f.name, f.help, f.name, f.kind)
	}
	line := append(p.line[:0], f.name...)
	line = append(line, suffix...)
	if len(f.labels) > 0 {
		line = append(line, '{')
		line = append(line, who.text...)
		for i, value := range values {
			line = appendLabel(line, i == 0 && who.text == "", names[i], validUTF8(value))
		}
		line = append(line, '}')
	}
	line = appendValue(append(line, ' '), pt.value)
	if !pt.time.IsZero() {
		line = strconv.AppendInt(append(line, ' '), pt.time.UnixMilli(), 10)
	}
	p.line = append(line, '\n')
	_, _ = p.text.Write(p.line)
}

// appendValue is quicker for whole numbers, which most values are.
func appendValue(line []byte, value float64) []byte {
	if value < 1<<53 && value == math.Trunc(value) {
		return strconv.AppendInt(line, int64(value), 10)
	}
	return strconv.AppendFloat(line, value, 'g', -1, 64)
}
