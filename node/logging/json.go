package logging

import (
	"context"
	"fmt"
	"log/slog"
	"path"

	"github.com/go-logr/logr"
)

func newJSONLogger(out streams) (_ logr.Logger, setLevel func(int)) {
	threshold := new(slog.LevelVar)
	options := &slog.HandlerOptions{AddSource: true, Level: threshold, ReplaceAttr: inKubeletStyle}
	handler := splitHandler{info: slog.NewJSONHandler(out.info, options), errors: slog.NewJSONHandler(out.errors, options)}
	// For slog, V(n) is the level -n.
	return logr.FromSlogHandler(handler), func(level int) { threshold.Set(slog.Level(-level)) }
}

// inKubeletStyle gives slog's own attributes the kubelet's keys, and values their usual forms.
func inKubeletStyle(_ []string, a slog.Attr) slog.Attr {
	if a.Key == slog.TimeKey && a.Value.Kind() == slog.KindTime {
		return slog.Float64("ts", float64(a.Value.Time().UnixMicro())/1000)
	}
	switch value := a.Value.Any().(type) {
	case slog.Level:
		if value >= slog.LevelError {
			return slog.Attr{}
		}
		return slog.Int("v", max(-int(value), 0))
	case *slog.Source:
		dir, file := path.Split(value.File)
		return slog.String("caller", fmt.Sprintf("%s/%s:%d", path.Base(dir), file, value.Line))
	case logr.Marshaler:
		return slog.Any(a.Key, marshaled{value})
	case error, fmt.Stringer:
		return slog.String(a.Key, fmt.Sprint(value)) // fmt survives a nil pointer.
	default:
		return a
	}
}

// marshaled leaves the call of MarshalLog to slog, which survives a nil pointer.
type marshaled struct{ logr.Marshaler }

func (m marshaled) LogValue() slog.Value { return slog.AnyValue(m.MarshalLog()) }

// splitHandler has one handler for errors, and one for all else.
type splitHandler struct{ info, errors slog.Handler }

func (h splitHandler) handlerFor(level slog.Level) slog.Handler {
	if level >= slog.LevelError {
		return h.errors
	}
	return h.info
}

func (h splitHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.handlerFor(level).Enabled(ctx, level)
}

func (h splitHandler) Handle(ctx context.Context, record slog.Record) error {
	return h.handlerFor(record.Level).Handle(ctx, record)
}

func (h splitHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return splitHandler{h.info.WithAttrs(attrs), h.errors.WithAttrs(attrs)}
}

func (h splitHandler) WithGroup(name string) slog.Handler {
	return splitHandler{h.info.WithGroup(name), h.errors.WithGroup(name)}
}
