package settings

import (
	"errors"
	"log/slog"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func parseLevel(text string) (slog.Level, error) {
	switch strings.ToLower(text) {
	case "debug":
		return slog.LevelDebug, nil
	case "info":
		return slog.LevelInfo, nil
	case "warn", "warning":
		return slog.LevelWarn, nil
	case "error":
		return slog.LevelError, nil
	case "off", "none":
		return slog.LevelError + 1, nil
	}
	return 0, errors.New("expected debug, info, warn, error or off")
}

// newLogger writes to standard error. Its handler escapes control characters.
func newLogger(level slog.Level) *slog.Logger {
	handler := slog.NewTextHandler(standardError{}, &slog.HandlerOptions{Level: level})
	return slog.New(handler).With("lib", "gocomm", "pid", os.Getpid())
}

// standardError bypasses os.Stderr, which ends the process if the pipe is closed.
type standardError struct{}

func (standardError) Write(line []byte) (int, error) {
	for {
		if n, err := unix.Write(unix.Stderr, line); !errors.Is(err, unix.EINTR) {
			return max(n, 0), err
		}
	}
}
