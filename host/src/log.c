/* NCCL's logger is variadic, and stable Rust cannot define such a function. */
#include <stdarg.h>
#include <stdio.h>

void braid_host_record(int level, const char *text);

void braid_host_logger(int level, unsigned long subsystems, const char *file, int line,
                       const char *format, ...) {
    (void)subsystems, (void)file, (void)line;
    char text[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    braid_host_record(level, text);
}
